"""The arguments of the modes that make clips: video, action and transfer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from omni_pipelines.spec.arguments import Count, Index, Real
from omni_pipelines.spec.embodiments import allowed_widths
from omni_pipelines.spec.files import check_clip_format, is_path, require_writable
from omni_pipelines.spec.inputs import clips_in, pictures_in
from omni_pipelines.spec.requests import Request, Sized, Upsample, UpsampleSeed
from omni_pipelines.spec.settings import Setting
from omni_pipelines.spec.values import Interval, Latents, tier

CONTROLS = ("edge", "blur", "depth", "seg", "wsm")  # in the order that the model reads them
DERIVABLE_CONTROLS = ("edge", "blur")
ActionMode = Literal["forward_dynamics", "inverse_dynamics", "policy"]
Strength = Literal["very_low", "low", "medium", "high", "very_high"]
BlurStrength = Literal["none", Strength]
Tier = Literal[256, 480, 704, 720]
ViewPoint = Literal["ego_view", "third_person_view", "wrist_view", "concat_view", "top_down_2d_view", "video_game_view"]
ClipEnd = Literal["first", "last"]

_FRAMES = Setting(int, short_name="frames")
StatesDuration = Annotated[bool, Setting(bool, "State a clip's length and frame rate in the prompt, as in training.")]


def _recorded(source: Any) -> str:
    """An input that is no file is still recorded, or the saved settings would describe another mode."""
    return str(source) if is_path(source) else "<not from a file>"


def control_sources(value: Any) -> dict[str, Any]:
    """Each control's clip, in the model's order. None stands for a control to derive from the source video."""
    names = [value] if isinstance(value, str) else value
    is_collection = isinstance(names, Mapping | list | tuple) and len(names) > 0
    if not is_collection or not all(isinstance(name, str) and name in CONTROLS for name in names):
        raise ValueError(f"should be a dict from {', '.join(CONTROLS)} to a clip, or names to derive from `video`")
    sources = names if isinstance(names, Mapping) else dict.fromkeys(names)
    return {name: sources[name] for name in CONTROLS if name in sources}


class ClipRequest(Request):
    fps: Annotated[Real, Field(ge=0.1, le=1000), Setting(float)]
    image: Annotated[Any, PlainValidator(pictures_in), Setting(Path, "The clip's first frame.", per_sample=True)] = None
    video: Annotated[
        Any,
        PlainValidator(clips_in),
        Setting(Path, "A clip to start from, to derive controls from, or to read actions from.", per_sample=True),
    ] = None

    copies: Count = Field(1, alias="num_videos_per_prompt")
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
            check_clip_format(self.save_to, self.fps)
            require_writable(self.save_to)
            if self.output_type != "pil":
                raise ValueError("With `save_to` the frames go to the file, so leave `output_type` out")
        return self

    @property
    def model_fps(self) -> float:
        """The rate in the prompt and the positions. cosmos-framework takes NTSC's 29.97 for 30; the file keeps it."""
        is_ntsc = abs(self.fps - round(self.fps)) < 0.002 * self.fps
        return float(round(self.fps)) if is_ntsc and self.rules.rounds_fps else self.fps

    def inputs_of(self, sample: int) -> dict[str, Any]:
        inputs = {"image": self.image, "video": self.video}
        return {name: _recorded(self.per_sample(sources)[sample]) for name, sources in inputs.items() if sources}


class SoundRequest(ClipRequest):
    enable_sound: Annotated[bool, Setting(bool, "Make sound together with the picture.", short_name="sound")] = False
    sound_latents: Latents = None

    @model_validator(mode="after")
    def _check_sound(self) -> Self:
        if self.sound_latents is not None and not self.enable_sound:
            raise ValueError("`sound_latents` needs enable_sound=True")
        return self


class VideoRequest(SoundRequest, Sized):
    kind = "video"

    num_frames: Annotated[Count, _FRAMES]
    add_duration_template: StatesDuration = True
    upsample: Upsample = None
    upsample_seed: UpsampleSeed = None
    condition_frame_indexes_vision: Annotated[
        Annotated[list[Index], Field(min_length=1)] | None,
        Setting(tuple[int, ...], "The latent frames to keep from --video.", short_name="keep_frames"),
    ] = None
    condition_video_keep: Annotated[
        ClipEnd | None, Setting(ClipEnd, "Which end of --video those come from.", short_name="keep")
    ] = None

    @model_validator(mode="after")
    def _check_length_and_conditions(self) -> Self:
        self.require_room(self.height, self.width, self.num_frames)
        for name in ("condition_frame_indexes_vision", "condition_video_keep"):
            if getattr(self, name) is not None and self.video is None:
                raise ValueError(f"`{name}` needs a `video` to continue")
        return self


class ActionRequest(SoundRequest):
    kind = "action"

    domain_name: Annotated[
        str,
        Setting(
            str,
            "Actions: the embodiment, such as umi, av or droid_lerobot. Predictions go to NAME.actions.json.",
            short_name="domain",
        ),
    ]
    mode: Annotated[
        ActionMode,
        Setting(
            ActionMode,
            "Actions: if left out, the one that fits --actions, --video or --image.",
            short_name="action_mode",
        ),
    ]
    actions: Annotated[
        Any, Setting(Path, "Actions: a JSON file of rows to play out from --image.", per_sample=True)
    ] = None
    chunk_size: Annotated[Count | None, Setting(int, "Actions: how many.")] = None
    resolution_tier: Annotated[Tier, BeforeValidator(tier), Setting(Tier, "Actions: a larger input is scaled down.")]
    view_point: Annotated[ViewPoint, Setting(ViewPoint, "Actions: where the camera is.")] = "ego_view"
    raw_action_dim: Annotated[
        Count | None, Setting(int, "Actions: the values in one, for a domain that has several widths.")
    ] = None
    action_latents: Latents = None

    def action_widths(self) -> tuple[int, ...]:
        return allowed_widths(self.domain_name, self.raw_action_dim, predicted=self.mode != "forward_dynamics")

    @model_validator(mode="before")
    @classmethod
    def _deduce_mode(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if "actions" in arguments:
            return {"mode": "forward_dynamics"} | arguments
        if "video" in arguments:
            return {"mode": "inverse_dynamics"} | arguments
        return {"mode": "policy"} | arguments

    @model_validator(mode="after")
    def _check_inputs_of_mode(self) -> Self:
        self.action_widths()
        if self.mode == "inverse_dynamics" and self.video is None:
            raise ValueError("inverse_dynamics needs a `video`")
        if self.image is None and self.video is None:
            raise ValueError(f"{self.mode} needs an `image`")
        predicts_actions = self.mode != "forward_dynamics"
        if predicts_actions == (self.actions is not None):
            raise ValueError("`actions` go with forward_dynamics, which needs them; the other modes predict them")
        if self.action_latents is not None and not predicts_actions:
            raise ValueError("`action_latents` is noise for predicted actions, and forward_dynamics predicts none")
        return self

    def inputs_of(self, sample: int) -> dict[str, Any]:
        inputs = super().inputs_of(sample)
        if self.actions is not None:
            inputs["actions"] = _recorded(self.actions)
        return inputs


class TransferRequest(ClipRequest, Sized):
    kind = "transfer"
    omitted = frozenset({"image", "latents"})

    controls: Annotated[
        Any,
        PlainValidator(control_sources),
        Setting(
            dict[str, Path],
            "Transfer: NAME=CLIP for edge, blur, depth, seg or wsm; or just edge or blur, to derive it from --video.",
            short_name="control",
            per_sample=True,
        ),
    ]
    control_weights: Annotated[
        dict[str, Annotated[Real, Field(ge=0)]] | None,
        Setting(dict[str, float], "Transfer: NAME=WEIGHT, for each control.", short_name="control_weight"),
    ] = None
    control_guidance: Annotated[Real, Setting(float, "Transfer: steers towards the controls. 1 turns it off.")]
    control_guidance_interval: Annotated[Interval | None, Setting(tuple[float, float])] = None
    edge_threshold: Annotated[Strength | None, Setting(Strength, "Transfer: for a derived edge control.")] = None
    blur_strength: Annotated[BlurStrength | None, Setting(BlurStrength, "Transfer: for a derived blur control.")] = None
    emphasize_control_in_prompt: Annotated[
        bool | None, Setting(bool, "Transfer: end the prompt by saying which controls to follow.")
    ] = None
    num_frames: Annotated[Count | None, _FRAMES] = None
    max_frames: Annotated[
        Count | None, Setting(int, "Transfer: as many frames as the first control has, up to this many.")
    ] = None
    add_duration_template: StatesDuration = True
    num_video_frames_per_chunk: Annotated[
        Count | None,
        Setting(int, "Transfer: a longer clip is made in chunks of this many frames.", short_name="chunk_frames"),
    ] = None
    num_conditional_frames: Annotated[
        Index, Setting(int, "Transfer: the frames that two chunks share.", short_name="overlap")
    ] = 1
    num_first_chunk_conditional_frames: Annotated[
        Index, Setting(int, "Transfer: the frames of --video that the clip starts with.", short_name="start_frames")
    ] = 0

    @model_validator(mode="after")
    def _check_controls(self) -> Self:
        derived = [name for name, source in self.controls.items() if source is None]
        can_derive = self.video is not None and all(name in DERIVABLE_CONTROLS for name in derived)
        if derived and not can_derive:
            raise ValueError(f"`controls` has no clip for {', '.join(derived)}; edge and blur can come from a `video`")
        uses_video = bool(derived or self.num_first_chunk_conditional_frames)
        if uses_video != (self.video is not None):
            raise ValueError(
                "`video` goes with a derived control, or with `num_first_chunk_conditional_frames` above 0"
            )
        if self.video is not None and len(self.video) > 1:
            raise ValueError("`video` should be one clip, which all prompts share")
        for name, control in (("edge_threshold", "edge"), ("blur_strength", "blur")):
            if getattr(self, name) and control not in derived:
                raise ValueError(f"`{name}` applies only when the {control} control is derived from `video`")
        if self.num_frames and self.max_frames:
            raise ValueError("Pass `num_frames` or `max_frames`, not both")
        weights = self.control_weights
        if weights is not None and (weights.keys() != self.controls.keys() or not sum(weights.values())):
            raise ValueError(f"`control_weights` should give a weight to each of {', '.join(self.controls)}, not all 0")
        return self

    @property
    def control_shares(self) -> tuple[float, ...] | None:
        """Each control's share of the target's attention. With None the target attends to all of them at once."""
        weights = self.control_weights
        if weights is None:
            return None
        return tuple(weights[name] / sum(weights.values()) for name in self.controls)

    @property
    def named_controls(self) -> tuple[str, ...]:
        """Those that the prompt's last sentence tells the model to follow."""
        given = self.emphasize_control_in_prompt
        emphasizes = self.rules.names_controls if given is None else given
        return tuple(self.controls) if emphasizes else ()

    def inputs_of(self, sample: int) -> dict[str, Any]:
        controls = {name: None if source is None else _recorded(source) for name, source in self.controls.items()}
        return super().inputs_of(sample) | {"controls": controls}
