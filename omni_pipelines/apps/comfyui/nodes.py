"""The nodes. Each converts its inputs to a pipeline's arguments, and the result to ComfyUI's types.

Saved workflows name these classes, their inputs and their outputs' positions, so all of those have to stay.
"""

from dataclasses import replace
from typing import Any, ClassVar, get_args

import torch
from huggingface_hub.utils import validate_repo_id
from torch import Tensor

from omni_pipelines import step_cache_settings
from omni_pipelines.apps.comfyui import files
from omni_pipelines.apps.comfyui.media import (
    Audio,
    as_frames,
    as_images,
    as_masks,
    as_tracks,
    as_video,
    to_audio,
    to_image,
)
from omni_pipelines.apps.comfyui.model import Model
from omni_pipelines.apps.comfyui.patcher import PipelinePatcher
from omni_pipelines.apps.comfyui.widgets import WRITABLE, Input, arguments_of, read_setting, widgets
from omni_pipelines.media.files import file_version
from omni_pipelines.spec.limits import limit
from omni_pipelines.spec.quantization import Quantize
from omni_pipelines.spec.video_requests import CONTROLS, DERIVABLE_CONTROLS

Inputs = dict[str, dict[str, Input]]  # the "required" ones and the "optional" ones
Settings = dict[str, Any]

MODEL, SETTINGS = "OMNI_COSMOS3", "OMNI_COSMOS3_SETTINGS"
_MODEL_INPUT: dict[str, Input] = {"model": (MODEL, {})}
_SETTINGS_INPUT: dict[str, Input] = {"settings": (SETTINGS, {"tooltip": "Other settings, from Setting nodes."})}
_USUAL = ("prompt", "negative_prompt", "seed", "num_inference_steps", "guidance_scale", "width", "height")
_OTHER_MODEL = "another Hub id"


def _socket(kind: str, tooltip: str) -> Input:
    return kind, {"tooltip": tooltip}


def _text(tooltip: str) -> Input:
    return "STRING", {"default": "", "tooltip": tooltip}


class _Node:
    CATEGORY = "Cosmos3"
    FUNCTION = "run"
    TITLE: ClassVar[str]


class Loader(_Node):
    TITLE = "Load Cosmos3"
    DESCRIPTION = "A model from the Hub or models/cosmos3. Its weights are fetched and loaded when they are first used."
    RETURN_TYPES = (MODEL,)
    RETURN_NAMES = ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        required: dict[str, Input] = {
            "name": ([*files.checkpoints(), _OTHER_MODEL], {"tooltip": "mini knows only coloured solids on a table."}),
            "hub_id": _text(f"With the name '{_OTHER_MODEL}', a repository such as someone/their-cosmos3."),
            "revision": _text("A branch, tag or commit of a model on the Hub, such as fp8."),
            "dtype": (["default", "bfloat16", "float16", "float32"], {"tooltip": "default is the checkpoint's own."}),
            "quantize": (["none", *get_args(Quantize)], {"tooltip": "8-bit weights change the image a little."}),
            "safety_checker": (
                "BOOLEAN",
                {"default": True, "tooltip": "NVIDIA's guardrail, if the model asks."},
            ),
        }
        return {"required": required}

    def run(
        self, name: str, hub_id: str, revision: str, dtype: str, quantize: str, safety_checker: bool
    ) -> tuple[Model]:
        hub_id = hub_id.strip()
        if bool(hub_id) != (name == _OTHER_MODEL):
            raise ValueError(f"`hub_id` and the `name` '{_OTHER_MODEL}' go together.")
        if hub_id:
            validate_repo_id(hub_id)
        options = {
            "revision": revision.strip() or None,
            "torch_dtype": None if dtype == "default" else getattr(torch, dtype),
            "quantize": None if quantize == "none" else quantize,
        }
        if not safety_checker:
            options["safety_checker"] = None
        return (Model(PipelinePatcher(hub_id or files.chosen(files.checkpoints(), name), options)),)


class Lora(_Node):
    TITLE = "Cosmos3 LoRA"
    DESCRIPTION = "Adds a LoRA from models/loras. Chain several to mix them."
    RETURN_TYPES = (MODEL,)
    RETURN_NAMES = ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        weight = ("FLOAT", {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01})
        return {"required": {**_MODEL_INPUT, "name": (files.loras(), {}), "weight": weight}}

    @classmethod
    def IS_CHANGED(cls, name: str, **_: Any) -> str:
        return str(file_version(files.lora_path(name)))

    def run(self, model: Model, name: str, weight: float) -> tuple[Model]:
        path = files.lora_path(name)
        return (replace(model, loras={**model.loras, path: model.loras.get(path, 0) + weight}),)


class StepCache(_Node):
    TITLE = "Cosmos3 Step Cache"
    DESCRIPTION = "Skips steps, at some cost to the image: SeaCache, or a file of `omni tune-cache` in models/cosmos3."
    RETURN_TYPES = (MODEL,)
    RETURN_NAMES = ("model",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        return {"required": {**_MODEL_INPUT, "name": (list(files.step_caches()), {})}}

    @classmethod
    def IS_CHANGED(cls, name: str, **_: Any) -> str:
        return str(file_version(files.chosen(files.step_caches(), name)))

    def run(self, model: Model, name: str) -> tuple[Model]:
        if model.step_cache is not None:
            raise ValueError("This model has a step cache already, and takes only one.")
        step_cache = files.chosen(files.step_caches(), name)
        step_cache_settings(step_cache)  # A faulty file is this node's error.
        return (replace(model, step_cache=step_cache),)


class Setting(_Node):
    TITLE = "Cosmos3 Setting"
    DESCRIPTION = "One more argument for a Cosmos3 node. Chain several to give more."
    RETURN_TYPES = (SETTINGS,)
    RETURN_NAMES = ("settings",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        value = _text("As in a job file: 5, true, 16:9, a list such as 400, 1000, or pairs such as edge=1; depth=3.")
        name = (WRITABLE, {"default": "flow_shift"})
        return {"required": {"name": name, "value": value}, "optional": _SETTINGS_INPUT}

    def run(self, name: str, value: str, settings: Settings | None = None) -> tuple[Settings]:
        if name in (settings or {}):
            raise ValueError(f"`{name}` is set by two Setting nodes.")
        return ({**(settings or {}), name: read_setting(name, value)},)


class Image(_Node):
    TITLE = "Cosmos3 Image"
    DESCRIPTION = "Images from text."
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        batch_size = ("INT", {"default": 1, "min": 1, "max": limit("samples")})
        required = {**_MODEL_INPUT, **widgets("image", *_USUAL), "batch_size": batch_size}
        return {"required": required, "optional": _SETTINGS_INPUT}

    def run(self, model: Model, batch_size: int, settings: Settings | None = None, **values: Any) -> tuple[Tensor]:
        arguments = arguments_of("image", values, settings) | {"num_images_per_prompt": batch_size}
        return (to_image(model.render("image", arguments).images),)


class Edit(_Node):
    TITLE = "Cosmos3 Edit and Inpaint"
    DESCRIPTION = (
        "With a mask or a strength, redraws the image, and the prompt describes the result. "
        "With neither, the prompt is an instruction."
    )
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        image = _socket("IMAGE", "Each image of the batch is edited.")
        mask = _socket("MASK", "The part to redraw: one mask for all images, or one for each.")
        required = {**_MODEL_INPUT, "image": image, **widgets("image", *_USUAL, "strength")}
        return {"required": required, "optional": {"mask": mask, **_SETTINGS_INPUT}}

    def run(
        self, model: Model, image: Tensor, mask: Tensor | None = None, settings: Settings | None = None, **values: Any
    ) -> tuple[Tensor]:
        arguments = arguments_of("image", values, settings) | {"image": as_images(image), "mask_image": as_masks(mask)}
        arguments["prompt"] = [arguments["prompt"]] * len(image)
        return (to_image(model.render("image", arguments).images),)


class _VideoNode(_Node):
    """Its outputs are the inputs of ComfyUI's Create Video."""

    RETURN_TYPES = ("IMAGE", "AUDIO", "FLOAT")
    RETURN_NAMES = ("frames", "audio", "fps")

    def _render(self, model: Model, mode: str, arguments: dict[str, Any]) -> tuple[Tensor, Audio | None, float]:
        output = model.render(mode, arguments)
        return to_image(output.frames[0]), to_audio(output), output.fps


class Video(_VideoNode):
    TITLE = "Cosmos3 Video"
    DESCRIPTION = "A video from text, given frames or audio. Nano and Super also make audio."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        optional = {
            "image": _socket("IMAGE", "The first frame."),
            "last_image": _socket("IMAGE", "The last frame."),
            "video": _socket("IMAGE", "Frames to start from, or with a strength, to redraw."),
            "audio": _socket("AUDIO", "Audio for the video to follow."),
        }
        required = {**_MODEL_INPUT, **widgets("video", *_USUAL, "num_frames", "fps", "enable_sound", "strength")}
        return {"required": required, "optional": optional | _SETTINGS_INPUT}

    def run(
        self,
        model: Model,
        image: Tensor | None = None,
        last_image: Tensor | None = None,
        video: Tensor | None = None,
        audio: Audio | None = None,
        settings: Settings | None = None,
        **values: Any,
    ) -> tuple[Tensor, Audio | None, float]:
        media = {
            "image": as_images(image),
            "last_image": as_images(last_image),
            "video": as_frames(video),
            "audio": as_tracks(audio),
        }
        return self._render(model, "video", arguments_of("video", values, settings) | media)


class Extend(_VideoNode):
    TITLE = "Cosmos3 Extend Video"
    DESCRIPTION = "The video, followed by new frames. ComfyUI's frames have no rate, so give the video's own as fps."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        video = _socket("IMAGE", "The frames to go on from.")
        audio = _socket("AUDIO", "Their audio, which Nano and Super continue.")
        required = {**_MODEL_INPUT, "video": video, **widgets("video", *_USUAL, "extend_by", "fps")}
        return {"required": required, "optional": {"audio": audio, **_SETTINGS_INPUT}}

    def run(
        self, model: Model, video: Tensor, audio: Audio | None = None, settings: Settings | None = None, **values: Any
    ) -> tuple[Tensor, Audio | None, float]:
        return self._render(model, "video", arguments_of("video", values, settings) | {"video": as_video(video, audio)})


class Transfer(_VideoNode):
    TITLE = "Cosmos3 Transfer"
    DESCRIPTION = "A video that follows control videos. ComfyUI's frames have no rate, so give theirs as fps."

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        choices = ["none", *DERIVABLE_CONTROLS, "+".join(DERIVABLE_CONTROLS)]
        derive = (choices, {"tooltip": "The controls to compute from video."})
        required = {**_MODEL_INPUT, **widgets("transfer", *_USUAL, "num_frames", "fps", "control_guidance")}
        optional = {name: _socket("IMAGE", f"The frames of the {name} control.") for name in CONTROLS}
        optional["video"] = _socket("IMAGE", "The frames to derive controls from.")
        return {"required": required | {"derive": derive}, "optional": optional | _SETTINGS_INPUT}

    def run(
        self, model: Model, derive: str, video: Tensor | None = None, settings: Settings | None = None, **values: Any
    ) -> tuple[Tensor, Audio | None, float]:
        sockets = {name: values.pop(name, None) for name in CONTROLS}
        controls = {name: as_frames(frames) for name, frames in sockets.items() if frames is not None}
        for name in derive.split("+") if derive != "none" else ():
            if name in controls:
                raise ValueError(f"The {name} control is connected, so it cannot be derived too.")
            controls[name] = None
        if not controls:
            raise ValueError(f"Connect one of {', '.join(CONTROLS)}, or derive a control from `video`.")
        arguments = arguments_of("transfer", values, settings) | {"controls": controls, "video": as_frames(video)}
        return self._render(model, "transfer", arguments)


class Upsample(_Node):
    TITLE = "Cosmos3 Upsample Prompt"
    DESCRIPTION = "Has the model's own reasoner turn a short prompt into the long caption that Cosmos3 was trained on."
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("caption",)

    @classmethod
    def INPUT_TYPES(cls) -> Inputs:
        medium = (["image", "video"], {"tooltip": "What the caption is for. Only a video has num_frames and fps."})
        required = {**_MODEL_INPUT, **widgets("video", "prompt", "seed"), "medium": medium}
        required |= widgets("video", "num_frames", "fps")
        image = _socket("IMAGE", "The video's first frame, which the reasoner is shown.")
        return {"required": required, "optional": {"image": image, **_SETTINGS_INPUT}}

    def run(
        self, model: Model, medium: str, image: Tensor | None = None, settings: Settings | None = None, **values: Any
    ) -> tuple[str]:
        if medium == "image" and (values["num_frames"] or values["fps"] or image is not None):
            raise ValueError("`num_frames`, `fps` and `image` go with the `medium` video.")
        return (model.write_caption(medium, arguments_of(medium, values, settings) | {"image": as_images(image)}),)


# The prefix keeps them apart from other packs' Cosmos3 nodes.
_NODES = (Loader, Lora, StepCache, Setting, Image, Edit, Video, Extend, Transfer, Upsample)
NODE_CLASS_MAPPINGS = {f"OmniCosmos3{node.__name__}": node for node in _NODES}
NODE_DISPLAY_NAME_MAPPINGS = {name: node.TITLE for name, node in NODE_CLASS_MAPPINGS.items()}
