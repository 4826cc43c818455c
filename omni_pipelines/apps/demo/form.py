"""A tab's inputs: how they are laid out, read into a call's arguments, and filled from a saved file's settings."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gradio as gr
from torch import Tensor

from omni_models.loading.adapters import active_weights
from omni_pipelines.apps.demo.brush import brush_component, painted_mask
from omni_pipelines.apps.demo.studio import Studio
from omni_pipelines.apps.demo.uploads import first_frame, read_upload
from omni_pipelines.apps.visitors import choosable_adapters
from omni_pipelines.media.fit import fit

EXAMPLES = {
    "image": [
        "A red cube on a white table, studio lighting.",
        "A blue sphere on the left and a yellow cone on the right of a wooden table",
        "A purple cylinder on a black table",
    ],
    "edit": ["A green cone on a white table", "A red cube on the left and a blue sphere on the right of a white table"],
    "video": ["A blue sphere moving left on a wooden table", "An orange cube slides to the right on a black table"],
}
LABELS = {  # by the pipelines' names
    "prompt": "Prompt",
    "image": "Picture",
    "mask_image": "Painted part",
    "strength": "Strength",
    "seed": "Seed",
    "width": "Width",
    "height": "Height",
    "num_images_per_prompt": "Images",
    "num_frames": "Frames",
    "num_inference_steps": "Steps",
    "guidance_scale": "Guidance",
    "enable_sound": "Sound",
    "negative_prompt": "Negative prompt",
    "lora": "Adapters",
}
# The order of the API's parameters. New ones go last.
_ORDER = (
    *("prompt", "image", "seed", "width", "height", "num_images_per_prompt", "num_frames", "num_inference_steps"),
    *("guidance_scale", "upsample", "cached", "enable_sound", "negative_prompt", "adapters", "adapter_strength"),
    *("mask_image", "strength", "is_instruction"),
)


class Form:
    def __init__(self, studio: Studio, mode: str) -> None:
        self.studio, self.mode = studio, mode
        self._inputs: dict[str, Any] = {}
        self._adapters = choosable_adapters(studio.transformer)
        self._usual_weights = active_weights(studio.transformer)

    @property
    def inputs(self) -> dict[str, Any]:
        return {name: self._inputs[name] for name in _ORDER if name in self._inputs}

    def add_prompt(self) -> None:
        self._inputs["prompt"] = gr.Textbox(
            label="Prompt", placeholder=EXAMPLES[self.mode][0], max_lines=8, elem_id=f"{self.mode}-prompt", scale=5
        )

    def add_settings(self) -> None:
        inputs, defaults, limits = self._inputs, self.studio.defaults[self.mode], self.studio.limits
        whole = partial(gr.Number, precision=0, min_width=100)
        if self.mode == "video":
            # Gradio's own picture input fails silently on HEIC and damaged files, and turns 16 bits white.
            inputs["image"] = gr.File(
                label="First frame (optional)", type="binary", height=130, elem_classes="omni-drop"
            )
            self.frame = gr.Image(label="First frame", interactive=False, visible=False, height=170, buttons=[])
        if self.mode == "edit":
            self._add_editing()
        with gr.Row():
            if self.mode != "edit":  # There the size follows the picture.
                inputs["width"] = whole(defaults["width"], label="Width")
                inputs["height"] = whole(defaults["height"], label="Height")
            if self.mode != "video":
                inputs["num_images_per_prompt"] = whole(1, label=f"Images (≤ {limits.max_images})")
            else:
                inputs["num_frames"] = whole(defaults["num_frames"], label=f"Frames (≤ {limits.max_frames})")
        with gr.Row():
            inputs["seed"] = whole(-1, label="Seed (-1: any)", min_width=130)
            inputs["num_inference_steps"] = whole(
                defaults["num_inference_steps"], label=f"Steps (≤ {limits.max_steps})"
            )
            inputs["guidance_scale"] = gr.Number(defaults["guidance_scale"], label="Guidance", step=0.5, min_width=100)
        self.notice = gr.HTML(
            html_template='<p role="status" class="omni-notice">{{value}}</p>',
            js_on_load=None,
            elem_classes="omni-quiet",
        )
        inputs["upsample"] = gr.Checkbox(label="Expand the prompt into a full caption first")
        inputs["cached"] = gr.Checkbox(label="Step cache: faster, and a little less exact")
        if self.mode == "video" and self.studio.pipelines["video"].sound_tokenizer is not None:
            inputs["enable_sound"] = gr.Checkbox(label="Sound")
        inputs["negative_prompt"] = gr.Textbox("", label="Negative prompt", placeholder="The model's own", max_lines=6)
        if self._adapters:
            choices = [(label, name) for name, label in self._adapters.items()]
            inputs["adapters"] = gr.CheckboxGroup(choices, value=list(self._usual_weights), label="Adapters")
            inputs["adapter_strength"] = gr.Slider(0, 2, 1.0, step=0.05, label="Adapter strength")
        gr.Examples(EXAMPLES[self.mode], inputs["prompt"])

    def _add_editing(self) -> None:
        inputs = self._inputs
        inputs["image"] = gr.File(label="Picture", type="binary", height=130, elem_classes="omni-drop")
        self.frame = inputs["mask_image"] = brush_component()
        inputs["strength"] = gr.Slider(0.05, 1, 1.0, step=0.05, label="Strength: lower keeps more of the picture")
        if self.studio.checkpoint.supports("edit"):
            inputs["is_instruction"] = gr.Checkbox(label="The prompt is an instruction, such as: make the cube blue")

    def picture_to_edit(self, data: bytes) -> Tensor:
        frame = read_upload(data)
        return fit(frame, *self.studio.working_size(*frame.shape[1:]))

    def _editing(self, given: dict[str, Any]) -> dict[str, Any]:
        if given["image"] is None:
            raise ValueError("Upload a picture first, or press Edit under one that you have made.")
        picture = self.picture_to_edit(given["image"])
        height, width = picture.shape[1:]
        mask = painted_mask(given["mask_image"], height, width)
        strength = given["strength"]
        if given.pop("is_instruction", False):
            if mask is not None or strength != 1:
                raise ValueError("An instruction works on the whole picture. Erase the paint, and set Strength to 1.")
            strength = None
            height, width = self.studio.instruction_size(height, width)
        elif mask is None and strength == 1:
            raise ValueError("That would keep nothing of the picture. Paint over a part of it, or lower Strength.")
        return given | {"image": picture, "mask_image": mask, "strength": strength, "height": height, "width": width}

    def arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """The checked arguments for the inputs' values."""
        given = dict(zip(self.inputs, values, strict=True))
        cached = bool(given.pop("cached"))
        if given["seed"] == -1:
            given["seed"] = None
        if self.mode == "edit":
            given = self._editing(given)
        elif given.get("image") is not None:
            given["image"] = first_frame(given["image"])
        if self._adapters:
            chosen, strength = given.pop("adapters"), given.pop("adapter_strength")
            is_usual = set(chosen) == self._usual_weights.keys() and strength == 1
            given["lora"] = None if is_usual else {name: strength * self._usual_weight(name) for name in chosen}
        return self.studio.checked(self.mode, given, cached=cached)

    def values_for(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The inputs' values for a saved file's record, and what of the record the page cannot set."""
        settings, defaults = record["settings"], self.studio.defaults[self.mode]
        values = {name: settings[name] for name in self.inputs.keys() & settings.keys() - {"image", "mask_image"}}
        if "is_instruction" in self.inputs:
            values["is_instruction"] = settings.keys().isdisjoint(("strength", "mask_image"))
        values |= {"upsample": False, "cached": "cache" in record}  # A saved prompt is the expanded one.
        if "num_images_per_prompt" in self.inputs:
            values["num_images_per_prompt"] = 1
        if values.get("seed") is None:
            values["seed"] = -1
        if values.get("negative_prompt") == defaults.get("negative_prompt", ""):
            values["negative_prompt"] = ""

        usual = {"recipe": "nvidia", "add_resolution_template": True, "add_duration_template": True}
        usual |= {"add_negative_template": True, "enable_sound": False, "lora": settings.get("lora")} | defaults
        if self.mode == "edit":
            values.setdefault("strength", 1.0)
            usual |= {name: settings.get(name) for name in ("height", "width")}
        missing = [name for name, value in settings.items() if name not in values and value != usual.get(name)]
        missing += [key for key in ("scheduler", "stopped_after", "not_recorded") if record.get(key)]
        if not self._restore_adapters(record.get("adapters") or [], values):
            missing.append("lora")
        return values, [LABELS.get(name, name).lower() for name in missing]

    def _restore_adapters(self, saved: list[Any], values: dict[str, Any]) -> bool:
        """Adapters are recognised by their content. False if the page cannot give exactly these."""
        in_effect = self.studio.transformer.adapters_in_effect()
        if not self._adapters or not all(isinstance(adapter, dict) for adapter in saved):
            return saved == in_effect
        origins = self.studio.transformer.adapter_origins
        name_of = {origins[name]["digest"]: name for name in self._adapters if name in origins}
        known = [adapter for adapter in saved if str(adapter.get("digest")) in name_of]
        weights = {name_of[adapter["digest"]]: float(adapter.get("weight") or 1) for adapter in known}
        strengths = {round(weight / self._usual_weight(name), 6) for name, weight in weights.items()}
        values |= {"adapters": list(weights), "adapter_strength": min(2, max(0, min(strengths, default=1)))}
        return len(known) == len(saved) and strengths <= {values["adapter_strength"]}

    def _usual_weight(self, name: str) -> float:
        return self._usual_weights.get(name) or 1.0
