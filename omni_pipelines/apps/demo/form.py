"""A tab's inputs: how they are laid out, and read into a call's arguments."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import gradio as gr
from torch import Tensor

from omni_pipelines.apps.demo.adapters import Adapters
from omni_pipelines.apps.demo.backend import DemoBackend
from omni_pipelines.apps.demo.brush import brush_component, painted_mask
from omni_pipelines.apps.demo.uploads import Upload, first_frame, read_upload, upload_component
from omni_pipelines.media.fit import fit
from omni_pipelines.spec.errors import ArgumentError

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
    "image": "Image",
    "mask_image": "Painted part",
    "strength": "Strength",
    "seed": "Seed",
    "width": "Width",
    "height": "Height",
    "num_images_per_prompt": "Images",
    "num_frames": "Frames",
    "num_inference_steps": "Steps",
    "guidance_scale": "Guidance",
    "enable_sound": "Audio",
    "negative_prompt": "Negative prompt",
    "lora": "Adapters",
    "upsample": "Expand the prompt",
}


class Form:
    def __init__(self, backend: DemoBackend, mode: str) -> None:
        self.backend = backend
        self.mode = mode
        self.inputs: dict[str, Any] = {}  # the components, by their arguments' names
        self.adapters = Adapters(backend.pipelines[mode])

    def add_prompt(self) -> None:
        self.inputs["prompt"] = gr.Textbox(
            label="Prompt", placeholder=EXAMPLES[self.mode][0], max_lines=8, elem_id=f"{self.mode}-prompt", scale=5
        )

    def add_settings(self) -> None:
        if self.mode == "video":
            self.inputs["image"] = upload_component("First frame (optional)")
            self.frame = gr.Image(label="First frame", interactive=False, visible=False, height=170, buttons=[])
        if self.mode == "edit":
            self._add_editing()
        self._add_numbers()
        self._add_options()
        gr.Examples(EXAMPLES[self.mode], self.inputs["prompt"])

    def _add_numbers(self) -> None:
        inputs = self.inputs
        defaults = self.backend.defaults[self.mode]
        limits = self.backend.limits
        whole = partial(gr.Number, precision=0, min_width=100)
        with gr.Row():
            if self.mode != "edit":  # There the size follows the image.
                inputs["width"] = whole(defaults["width"], label="Width")
                inputs["height"] = whole(defaults["height"], label="Height")
            if self.mode != "video":
                inputs["num_images_per_prompt"] = whole(1, label=f"Images (≤ {limits.max_images})")
            else:
                inputs["num_frames"] = whole(defaults["num_frames"], label=f"Frames (≤ {limits.max_frames})")
        with gr.Row():
            # It is text, because a browser rounds numbers above 2**53.
            inputs["seed"] = gr.Textbox("-1", label="Seed (-1: any)", max_lines=1, min_width=130)
            inputs["num_inference_steps"] = whole(
                defaults["num_inference_steps"], label=f"Steps (≤ {limits.max_steps})"
            )
            guidance = self.backend.usual_guidance(self.mode, cached=False)
            inputs["guidance_scale"] = gr.Number(
                guidance, label="Guidance", step=0.5, min_width=100, visible=guidance is not None
            )
        self.notice = gr.HTML(
            html_template='<p role="status" class="omni-notice">{{value}}</p>',
            js_on_load=None,
            elem_classes="omni-quiet",
        )

    def _add_options(self) -> None:
        inputs = self.inputs
        inputs["upsample"] = gr.Checkbox(label="Expand the prompt into a full caption first")
        has_cache = self.mode in self.backend.cached_modes  # A step plan is for one mode.
        inputs["cached"] = gr.Checkbox(label="Step cache: faster, and a little less exact", visible=has_cache)
        if self.mode == "video" and self.backend.pipelines["video"].sound_tokenizer is not None:
            inputs["enable_sound"] = gr.Checkbox(label="Audio")
        inputs["negative_prompt"] = gr.Textbox("", label="Negative prompt", placeholder="The model's own", max_lines=6)
        if self.adapters.names:
            inputs["adapters"] = gr.CheckboxGroup(
                list(self.adapters.names), value=self.adapters.active, label="Adapters"
            )
            inputs["adapter_strength"] = gr.Slider(0, 2, 1.0, step=0.05, label="Adapter strength")

    def _add_editing(self) -> None:
        inputs = self.inputs
        inputs["image"] = upload_component("Image")
        self.frame = inputs["mask_image"] = brush_component()
        inputs["strength"] = gr.Slider(0.05, 1, 1.0, step=0.05, label="Strength: lower keeps more of the image")
        if self.backend.checkpoint.supports("edit"):
            inputs["is_instruction"] = gr.Checkbox(label="The prompt is an instruction, such as: make the cube blue")

    @staticmethod
    def read(inputs: Mapping[str, Any], values: Sequence[Any]) -> dict[str, Any]:
        """What a listener with `preprocess=False` was sent, by name. All but the upload is preprocessed here."""
        given = dict(zip(inputs, values, strict=True))
        for name in inputs.keys() - {"image"}:
            try:
                given[name] = inputs[name].preprocess(given[name])
            except gr.Error as error:
                raise ValueError(f"{inputs[name].label}: {error.message}") from None
        return given

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The call's arguments for the inputs' values."""
        given = {**given, "seed": parsed_seed(given["seed"])}
        cached = bool(given.pop("cached"))
        if self.mode == "edit":
            given = self._editing(given)
        elif given.get("image") is not None:
            given["image"] = first_frame(given["image"])
        if self.adapters.names:
            given["lora"] = self.adapters.lora_argument(given.pop("adapters"), given.pop("adapter_strength"))
        return self.backend.arguments(self.mode, given, cached=cached)

    def image_to_edit(self, upload: Upload) -> Tensor:
        frame = read_upload(upload)
        return fit(frame, *self.backend.size_within_limit(*frame.shape[1:]))

    def _editing(self, given: dict[str, Any]) -> dict[str, Any]:
        if given["image"] is None:
            raise ValueError("Upload an image first, or press Edit under one that you have made.")
        image = self.image_to_edit(given["image"])
        height, width = image.shape[1:]
        mask = painted_mask(given["mask_image"], height, width)
        strength = given["strength"]
        if given.pop("is_instruction", False):
            if mask is not None or strength != 1:
                raise ValueError("An instruction works on the whole image. Clear the paint, and set Strength to 1.")
            strength = None
            height, width = self.backend.instruction_size(height, width)
        elif mask is None and strength == 1:
            raise ValueError("That would keep nothing of the image. Paint over a part of it, or lower Strength.")
        return given | {"image": image, "mask_image": mask, "strength": strength, "height": height, "width": width}


def parsed_seed(value: str | int | None) -> int | None:
    text = "" if value is None else str(value).strip()
    if text in ("", "-1"):
        return None
    try:
        return int(text)
    except ValueError:
        raise ArgumentError("`seed` should be a whole number, or -1 for any.") from None
