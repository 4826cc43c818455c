"""The arguments of the pipelines that make clips."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator
from torch import Tensor

from omni_pipelines.arguments import Count, Index, Real
from omni_pipelines.cosmos3.inputs.embodiments import find_embodiment
from omni_pipelines.cosmos3.inputs.requests import Interval, Request, Sized
from omni_pipelines.media.controls import DERIVABLE, Strength
from omni_pipelines.media.files import require_writable
from omni_pipelines.media.read import is_path, is_picture
from omni_pipelines.media.write_video import check_format

CONTROLS = ("edge", "blur", "depth", "seg", "wsm")  # in the order that the model reads them
ActionMode = Literal["forward_dynamics", "inverse_dynamics", "policy"]


def _images(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _videos(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [value] if not value or is_picture(value[0]) else list(value)
    return list(value) if getattr(value, "ndim", 0) == 5 else [value]


def _recorded(source: Any) -> str:
    """Left out, an input would make the saved settings describe another mode."""
    return str(source) if is_path(source) else "<not from a file>"


def control_sources(value: Any) -> dict[str, Any]:
    """In the model's order. None stands for a control to derive from the source video."""
    names = [value] if isinstance(value, str) else value
    if (
        not isinstance(names, Mapping | list | tuple)
        or not names
        or not all(isinstance(n, str) and n in CONTROLS for n in names)
    ):
        raise ValueError(f"should be a dict from {', '.join(CONTROLS)} to a clip, or names to derive from `video`")
    return {name: names[name] if isinstance(names, Mapping) else None for name in CONTROLS if name in names}


class ClipRequest(Request):
    unsaved = Request.unsaved | {"save_to", "save_metadata", "image", "video", "controls"}
    unsaved |= {"actions", "sound_latents", "action_latents"}

    copies: Count = Field(1, alias="num_videos_per_prompt")
    fps: Annotated[Real, Field(ge=0.1, le=1000)]
    image: Annotated[Any, PlainValidator(_images)] = None
    video: Annotated[Any, PlainValidator(_videos)] = None
    save_to: Path | None = None
    save_metadata: bool = True

    @model_validator(mode="after")
    def _check_media(self) -> Self:
        if self.image is not None and self.video is not None:
            raise ValueError("Pass `image` or `video`, not both")
        for name, sources in (("image", self.image), ("video", self.video)):
            if sources is not None and len(sources) not in (1, len(self.prompt)):
                raise ValueError(f"`{name}` should be one for all prompts or one for each (got {len(sources)})")
        if self.save_to is not None:
            check_format(self.save_to, self.fps)
            require_writable(self.save_to)
            if self.output_type != "pil":
                raise ValueError("With `save_to` the frames go to the file, so leave `output_type` out")
        return self

    def inputs_of(self, sample: int) -> dict[str, Any]:
        sources = {
            name: self.per_sample(given)[sample] for name in ("image", "video") if (given := getattr(self, name))
        }
        return {name: _recorded(source) for name, source in sources.items()}


class SoundRequest(ClipRequest):
    enable_sound: bool = False
    sound_latents: Tensor | None = None

    @model_validator(mode="after")
    def _check_sound(self) -> Self:
        if self.sound_latents is not None and not self.enable_sound:
            raise ValueError("`sound_latents` needs enable_sound=True")
        return self


class VideoRequest(SoundRequest, Sized):
    kind = "video"

    upsample: Any = None
    num_frames: Count
    add_duration_template: bool = True
    condition_frame_indexes_vision: Annotated[list[Index], Field(min_length=1)] | None = None
    condition_video_keep: Literal["first", "last"] | None = None

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        for name in ("condition_frame_indexes_vision", "condition_video_keep"):
            if getattr(self, name) is not None and self.video is None:
                raise ValueError(f"`{name}` needs a `video` to continue")
        return self


def _deduce_mode(arguments: dict[str, Any]) -> dict[str, Any]:
    usual = "forward_dynamics" if "actions" in arguments else "inverse_dynamics" if "video" in arguments else "policy"
    return {"mode": usual} | arguments


class ActionRequest(SoundRequest):
    kind = "action"

    mode: ActionMode
    domain_name: str
    actions: Any = None
    chunk_size: Count | None = None
    resolution_tier: Annotated[
        Literal[256, 480, 704, 720], BeforeValidator(lambda tier: int(tier) if str(tier).isdigit() else tier)
    ]
    view_point: Literal["ego_view", "third_person_view", "wrist_view", "concat_view"] = "ego_view"
    action_latents: Tensor | None = None

    _deduce_mode = model_validator(mode="before")(_deduce_mode)

    @model_validator(mode="after")
    def _check_inputs_of_mode(self) -> Self:
        find_embodiment(self.domain_name)
        if self.video is None and (self.image is None or self.mode == "inverse_dynamics"):
            raise ValueError(f"{self.mode} needs {'a `video`' if self.mode == 'inverse_dynamics' else 'an `image`'}")
        if (self.actions is None) == (self.mode == "forward_dynamics"):
            raise ValueError("`actions` go with forward_dynamics, which needs them; the other modes predict them")
        if self.action_latents is not None and self.mode == "forward_dynamics":
            raise ValueError("`action_latents` is noise for predicted actions, and forward_dynamics predicts none")
        return self

    def inputs_of(self, sample: int) -> dict[str, Any]:
        return super().inputs_of(sample) | ({} if self.actions is None else {"actions": _recorded(self.actions)})


class TransferRequest(ClipRequest, Sized):
    kind = "transfer"

    controls: Annotated[Any, PlainValidator(control_sources)]
    control_weights: dict[str, Annotated[Real, Field(ge=0)]] | None = None
    control_guidance: Real
    control_guidance_interval: Interval | None = None
    num_frames: Count | None = None
    add_duration_template: bool = True
    num_video_frames_per_chunk: Count | None = None
    num_conditional_frames: Index = 1
    num_first_chunk_conditional_frames: Index = 0
    edge_threshold: Strength | None = None
    blur_strength: Strength | None = None

    @model_validator(mode="after")
    def _check_controls(self) -> Self:
        derived = [name for name, source in self.controls.items() if source is None]
        if any(name not in DERIVABLE for name in derived) or (derived and self.video is None):
            raise ValueError(f"`controls` has no clip for {', '.join(derived)}; edge and blur can come from a `video`")
        if (self.video is not None) != bool(derived or self.num_first_chunk_conditional_frames):
            raise ValueError(
                "`video` goes with a derived control, or with `num_first_chunk_conditional_frames` above 0"
            )
        if self.video is not None and len(self.video) > 1:
            raise ValueError("`video` should be one clip, which all prompts share")
        for name, kind in (("edge_threshold", "edge"), ("blur_strength", "blur")):
            if getattr(self, name) and kind not in derived:
                raise ValueError(f"`{name}` applies only when the {kind} control is derived from `video`")
        weights = self.control_weights
        if weights is not None and (weights.keys() != self.controls.keys() or not sum(weights.values())):
            raise ValueError(f"`control_weights` should give a weight to each of {', '.join(self.controls)}, not all 0")
        return self

    def inputs_of(self, sample: int) -> dict[str, Any]:
        named = {name: None if source is None else _recorded(source) for name, source in self.controls.items()}
        return super().inputs_of(sample) | {"controls": named}
