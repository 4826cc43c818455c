"""The arguments of the modes that make videos. Those of actions have a file of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PlainValidator, model_validator

from omni_pipelines.spec.arguments import Count, Index, Real
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import check_video_format, holds_audio
from omni_pipelines.spec.inputs import audios_in, recorded, videos_in
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.prompts import PromptMetadata
from omni_pipelines.spec.requests import Images, InputImage, RedrawStrength, Request, Sized, Upsample, UpsampleSeed
from omni_pipelines.spec.settings import Input, Setting
from omni_pipelines.spec.values import Fps, Interval, Latents, Scale

CONTROLS = ("edge", "blur", "depth", "seg", "wsm")  # in the order that the model reads them
DERIVABLE_CONTROLS = ("edge", "blur")
Strength = Literal["very_low", "low", "medium", "high", "very_high"]
BlurStrength = Literal["none", Strength]
VideoEnd = Literal["first", "last"]

_EXCLUDED_BY = {
    "strength": ("last_image", "condition_video_keep"),
    "extend_by": ("strength", "last_image", "audio", "latents", "sound_latents", "condition_video_keep"),
}
_FRAMES = Setting(
    int, "The video's length in frames.", short_name="frames", aliases="frame_count frame_num n_frames video_length"
)
_SOUND = Setting(
    bool,
    "Generate audio too. With --extend-by, this is the default if --video has audio.",
    short_name="sound",
    aliases="generate_sound generate_audio sound_gen",
)
StatesDuration = Annotated[
    bool,
    Setting(
        bool, "State a video's length and frame rate in the prompt, as in training.", aliases="use_duration_template"
    ),
]


def control_sources(value: Any) -> dict[str, Any]:
    """Each control's video, in the model's order. None stands for a control to derive from the source video."""
    names = [value] if isinstance(value, str) else value
    is_collection = isinstance(names, Mapping | list | tuple) and len(names) > 0
    if not is_collection or not all(isinstance(name, str) and name in CONTROLS for name in names):
        raise ArgumentError("should be a dict from {} to a video, or names to derive from `video`", ", ".join(CONTROLS))
    sources = names if isinstance(names, Mapping) else dict.fromkeys(names)
    return {name: sources[name] for name in CONTROLS if name in sources}


class FramesRequest(Request):
    fps: Annotated[Fps, Setting(float, "The frame rate.", aliases="frame_rate framerate frames_per_second action_fps")]
    """It runs from 0.1 to 1,000. A call that follows an input video takes that video's rate by default.

    Inputs that differ in rate need it. At another rate, up to 16 times, an input's audio changes speed and pitch with
    its frames.
    """
    image: InputImage = None
    video: Annotated[
        Any,
        PlainValidator(videos_in),
        Input(
            Path,
            "A video to start from, redraw or extend, to derive controls from, or to read actions from.",
            aliases="input_video video_path video_reference",
        ),
    ] = None

    copies: Count = Field(1, alias="num_videos_per_prompt")
    """The number of videos for each prompt."""
    save_to: Path | None = None
    """An MP4, GIF or WebP file to write while decoding. `.frames` then holds the paths.

    An MP4's frames are not kept in memory, but its audio is, at 23 MB a minute.
    """
    save_metadata: bool = True
    """False leaves the prompt and the settings out of the file of `save_to`."""

    @model_validator(mode="after")
    def _check_media(self) -> Self:
        if self.image is not None and self.video is not None:
            raise ArgumentError("Pass `image` or `video`, not both")
        if self.save_to is not None:
            check_video_format(self.save_to, self.fps)
            if self.output_type != "pil":
                raise ArgumentError("With `save_to` the frames go to the file, so leave `output_type` out")
        return self

    def require_room_for_result(self, pixels: int) -> None:
        """For a video that is made in chunks. Only an MP4 is written as its frames come, and so may be any size."""
        if self.save_to is None or self.save_to.suffix.lower() != ".mp4":
            require_within("call_pixels", pixels, Message("Without an .mp4 as `save_to`, the result"))

    @property
    def model_fps(self) -> float:
        """The rate in the prompt and the positions. cosmos-framework takes NTSC's 29.97 for 30; the file keeps it."""
        is_ntsc = abs(self.fps - round(self.fps)) < 0.002 * self.fps
        return float(round(self.fps)) if is_ntsc and self.rules.rounds_fps else self.fps


class AudioRequest(FramesRequest):
    enable_sound: Annotated[bool, _SOUND] = False
    sound_latents: Latents = None
    """The audio's starting noise, `[batch, channels, latent length]`."""

    @model_validator(mode="after")
    def _check_sound(self) -> Self:
        if self.sound_latents is not None and not self.enable_sound:
            raise ArgumentError("`sound_latents` needs enable_sound=True")
        makes_audio = self.enable_sound and getattr(self, "audio", None) is None
        if makes_audio and self.save_to is not None and not holds_audio(self.save_to):
            raise ArgumentError("A {} file cannot hold the audio of `enable_sound`. Write an .mp4", self.save_to.suffix)
        return self


class VideoRequest(AudioRequest, Sized):
    kind = "video"

    enable_sound: Annotated[bool | None, _SOUND] = None  # type: ignore[assignment]
    """Only Nano and Super can, and `save_to` must then be an MP4."""
    num_frames: Annotated[Count, _FRAMES]
    """The model takes 4k+1 frames (any number for `mini`). The recipe rounds other counts, with a warning."""
    add_duration_template: StatesDuration = True
    upsample: Upsample = None
    upsample_seed: UpsampleSeed = None
    condition_frame_indexes_vision: Annotated[
        Annotated[list[Index], Field(min_length=1)] | None,
        Setting(
            tuple[int, ...],
            "The latent frames to keep from --video.",
            short_name="keep_frames",
            aliases="condition_frame_indexes",
        ),
    ] = None
    """The default is the first two, which are five frames (two for `mini`)."""
    condition_video_keep: Annotated[
        VideoEnd | None, Setting(VideoEnd, "The end of --video that the kept frames come from.", short_name="keep")
    ] = None
    last_image: Annotated[Images, Input(Path, "The video's last frame.", aliases="last_frame end_image")] = None
    audio: Annotated[
        Any,
        PlainValidator(audios_in),
        Input(Path, "The audio that the video should follow.", aliases="audio_path audio_reference"),
    ] = None
    """It is a file, `(samples, rate)`, or samples at 48 kHz.

    It is cut or padded to the video's length, and becomes the result's audio. The checkpoint needs an audio encoder.
    """
    strength: RedrawStrength = None
    extend_by: Annotated[
        Count | None, Setting(int, "Add this many frames to --video, in chunks of at most --frames.")
    ] = None
    """New audio has the level of the eight seconds before it. A model without audio leaves the new frames silent."""

    @model_validator(mode="before")
    @classmethod
    def _settle_sound(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if "audio" in arguments:
            return arguments | {"enable_sound": True}
        return {"enable_sound": False} | arguments

    @model_validator(mode="after")
    def _check_length_and_conditions(self) -> Self:
        self.require_room(self.height, self.width, self.num_frames)
        if self.extend_by is None:
            require_within("call_pixels", self.batch * self.num_frames * self.output_pixels, "The batch")
        for name in ("condition_frame_indexes_vision", "condition_video_keep", "strength", "extend_by"):
            if getattr(self, name) is not None and self.video is None:
                raise ArgumentError("`{}` needs a `video`", name)
        for name, others in _EXCLUDED_BY.items():
            for other in others:
                if getattr(self, name) is not None and getattr(self, other) is not None:
                    raise ArgumentError("`{}` does not go with `{}`", name, other)
        if self.skipped_steps and self.enable_sound and self.audio is None:
            raise ArgumentError(
                "With a `strength` below 1, `enable_sound` needs `audio`. That may be the video's own file"
            )
        if self.extend_by is not None:
            self._check_extending()
        return self

    def _check_extending(self) -> None:
        if len(self.video) > 1:
            raise ArgumentError("`extend_by` takes one `video` (got {})", len(self.video))
        if self.output_type == "latent":
            raise ArgumentError("`extend_by` joins frames, so `output_type` cannot be 'latent'")
        kept = self.kept_latent_frames
        if kept != list(range(len(kept))):
            raise ArgumentError("With `extend_by`, `condition_frame_indexes_vision` should count up from 0")

    @property
    def kept_latent_frames(self) -> list[int]:
        """Those that come from `image` or `video`."""
        if self.image is not None:
            return [0]
        usual = () if self.video is None or self.strength is not None else (0, 1)
        return sorted(set(self.condition_frame_indexes_vision or usual))

    def prompt_metadata(self, num_frames: int) -> PromptMetadata:
        templates = (self.add_resolution_template, self.add_duration_template)
        return PromptMetadata(self.height, self.width, num_frames, self.model_fps, *templates)


class TransferRequest(FramesRequest, Sized):
    kind = "transfer"
    omitted = frozenset({"image", "latents"})
    selected_by = ("controls",)

    controls: Annotated[
        dict[str, Any],
        PlainValidator(control_sources),
        Setting(
            dict[str, Path],
            "A video for edge, blur, depth, seg or wsm, as NAME=VIDEO. Without one, edge and blur come from --video.",
            short_name="control",
            per_sample=True,
        ),
    ]
    """In Python it is a dict, with None for a control to derive. Deriving needs the extra `controls`."""
    control_weights: Annotated[
        dict[str, Annotated[Real, Field(ge=0)]] | None,
        Setting(dict[str, float], "The weight of each control, as NAME=WEIGHT.", short_name="control_weight"),
    ] = None
    """The default is equal weights, except that the recipe `diffusers` then attends to all controls at once."""
    control_guidance: Annotated[Scale, Setting(float, "The scale of guidance towards the controls. 1 turns it off.")]
    """It steers away from the prediction without controls, and text guidance applies to the result."""
    control_guidance_interval: Annotated[
        Interval | None,
        Setting(tuple[float, float], "Guide towards the controls only between these timesteps."),
    ] = None
    edge_threshold: Annotated[
        Strength | None, Setting(Strength, "The threshold of a derived edge control. The default is medium.")
    ] = None
    blur_strength: Annotated[
        BlurStrength | None, Setting(BlurStrength, "The strength of a derived blur control. The default is medium.")
    ] = None
    emphasize_control_in_prompt: Annotated[
        bool | None, Setting(bool, "End the prompt with a sentence that names the controls.")
    ] = None
    num_frames: Annotated[Count | None, _FRAMES] = None
    """A transfer's controls must have that many, and by default it is as long as they are."""
    max_frames: Annotated[
        Count | None, Setting(int, "Generate as many frames as the first control has, up to this many.")
    ] = None
    add_duration_template: StatesDuration = True
    num_video_frames_per_chunk: Annotated[
        Count | None,
        Setting(int, "Generate the video in chunks of this many frames.", short_name="chunk_frames"),
    ] = None
    """As in cosmos-framework, a shorter video is padded to a whole chunk, so lower this for a quick preview."""
    num_conditional_frames: Annotated[
        Index, Setting(int, "The number of frames that two chunks share.", short_name="overlap")
    ] = 1
    """It is 0 or 4k+1."""
    num_first_chunk_conditional_frames: Annotated[
        Index, Setting(int, "Start with this many frames of --video.", short_name="start_frames")
    ] = 0

    @model_validator(mode="after")
    def _check_controls(self) -> Self:
        derived = [name for name, source in self.controls.items() if source is None]
        can_derive = self.video is not None and all(name in DERIVABLE_CONTROLS for name in derived)
        if derived and not can_derive:
            raise ArgumentError(
                "`controls` has no video for {}; edge and blur can come from a `video`", ", ".join(derived)
            )
        uses_video = bool(derived or self.num_first_chunk_conditional_frames)
        if uses_video != (self.video is not None):
            raise ArgumentError(
                "`video` goes with a derived control, or with `num_first_chunk_conditional_frames` above 0"
            )
        if self.video is not None and len(self.video) > 1:
            raise ArgumentError("`video` should be one video, which all prompts share")
        for name, control in (("edge_threshold", "edge"), ("blur_strength", "blur")):
            if getattr(self, name) and control not in derived:
                raise ArgumentError("`{}` applies only when the {} control is derived from `video`", name, control)
        if self.num_frames and self.max_frames:
            raise ArgumentError("Pass `num_frames` or `max_frames`, not both")
        weights = self.control_weights
        if weights is not None and (weights.keys() != self.controls.keys() or not sum(weights.values())):
            raise ArgumentError(
                "`control_weights` should give a weight to each of {}, not all 0", ", ".join(self.controls)
            )
        return self

    @property
    def control_shares(self) -> tuple[float, ...] | None:
        """Each control's share of the target's attention. With None the target attends to all of them at once."""
        weights = self.control_weights
        if weights is None:
            return None
        return tuple(weights[name] / sum(weights.values()) for name in self.controls)

    def prompt_metadata(self, num_frames: int) -> PromptMetadata:
        emphasizes = self.emphasize_control_in_prompt
        if emphasizes is None:
            emphasizes = self.rules.names_controls
        return PromptMetadata(
            self.height,
            self.width,
            num_frames,
            max(1, round(self.fps)) if self.rules.rounds_fps else self.fps,
            self.add_resolution_template,
            self.add_duration_template,
            is_transfer=True,
            named_controls=tuple(self.controls) if emphasizes else (),
        )

    def inputs_of(self, sample: int) -> dict[str, Any]:
        controls = {name: None if source is None else recorded(source) for name, source in self.controls.items()}
        return super().inputs_of(sample) | {"controls": controls}
