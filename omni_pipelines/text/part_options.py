"""An image or video part's options, under the names of qwen-vl-utils and transformers: its size and its frames."""

import math
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from omni_models.vision.preprocessing import Areas
from omni_models.vision.spec import VisionSpec
from omni_pipelines.spec.arguments import Arguments, Count, Real
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within

# The ways to choose one thing. Options of different ways contradict each other.
SIZES = ({"min_pixels", "max_pixels", "total_pixels"}, {"size"}, {"resized_height", "resized_width"})
FRAME_COUNTS = ({"fps", "min_frames", "max_frames"}, {"nframes"}, {"num_frames"})
_Amount = Annotated[Count, Field(le=2**40)]
_Rate = Annotated[Real, Field(ge=0.001, le=1000)]
_Seconds = Annotated[Real, Field(ge=0, le=10**9)]
_LOW_DETAIL_PIXELS = 512 * 512
_MOST_TOKENS_IN_FRAME = 768  # in qwen-vl-utils, however large a frame's share of `total_pixels` is


class ImageOptions(Arguments):
    detail: Literal["auto", "low", "high"] = "auto"
    """OpenAI's option. `"low"` limits a frame to the area of 512×512 pixels."""
    min_pixels: _Amount | None = None
    """The least area of a frame after resizing. The area decides the number of tokens."""
    max_pixels: _Amount | None = None
    """The largest area of a frame after resizing. Both bounds default to the checkpoint's."""
    size: dict[Literal["shortest_edge", "longest_edge"], _Amount] | None = None
    """transformers' `{"shortest_edge": ..., "longest_edge": ...}`, which are areas. For Qwen3-VL and Cosmos3 they count
    all frames of a video together."""
    resized_height: _Amount | None = None
    """The exact height, which is rounded to whole tokens."""
    resized_width: _Amount | None = None
    """The exact width, which goes with `resized_height`."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        for ways in (SIZES, FRAME_COUNTS):
            given = [min(way & self.model_fields_set) for way in ways if way & self.model_fields_set]
            if len(given) > 1:
                raise ArgumentError("`{}` does not go with `{}`", given[0], given[1])
        if (self.resized_height is None) != (self.resized_width is None):
            raise ArgumentError("`resized_height` and `resized_width` go together")
        if self.detail == "low" and (self.size or self.resized_height):
            raise ArgumentError("A low `detail` does not go with `size` or `resized_height`")
        return self

    def image_size(self, spec: VisionSpec, height: int, width: int) -> tuple[int, int]:
        areas = self._areas(spec.images.areas, self.max_pixels)
        return self._exact_size(spec) or spec.fitted_size(height, width, areas)

    def _exact_size(self, spec: VisionSpec) -> tuple[int, int] | None:
        if self.resized_height is None or self.resized_width is None:
            return None
        return spec.fitted_size(self.resized_height, self.resized_width, Areas(0, 2**80))

    def _areas(self, usual: Areas, most_in_frame: int | None, frames: int = 1) -> Areas:
        """The bounds on the area of so many frames together. A bound that is given wins over the checkpoint's other."""
        size = self.size or {}
        least = size.get("shortest_edge") or (self.min_pixels or 0) * frames
        most = size.get("longest_edge") or (most_in_frame or 0) * frames or max(least, usual.most)
        if self.detail == "low":
            most = min(most, _LOW_DETAIL_PIXELS * frames)
        if least > most:
            name = "size" if size else "min_pixels"
            raise ArgumentError("`{}` asks for at least {:,} pixels, but at most {:,} are allowed.", name, least, most)
        return Areas(least or min(usual.least, most), most)


class VideoOptions(ImageOptions):
    total_pixels: _Amount | None = None
    """A budget for the whole video, in which a pair of frames counts once."""
    fps: _Rate | None = None
    """How many evenly spaced frames of each second the model sees. The default is the checkpoint's, or 2."""
    min_frames: _Amount | None = None
    """The fewest frames to sample. The default is the checkpoint's, or 4."""
    max_frames: _Amount | None = None
    """The most frames to sample. The default is the checkpoint's, or 768."""
    nframes: _Amount | None = None
    """Sample this many evenly spaced frames. As in qwen-vl-utils, it is rounded to whole pairs."""
    num_frames: _Amount | None = None
    """The same, under transformers' name."""
    do_sample_frames: bool | None = None
    """If false, the model sees every frame."""
    sample_fps: _Rate | None = None
    """The frame rate of a list of frames. It defaults to `fps`, so that the model sees all of them."""
    video_start: _Seconds = 0.0
    """Where to start, in seconds."""
    video_end: _Seconds | None = None
    """Where to stop, in seconds."""

    @model_validator(mode="after")
    def _check_frames(self) -> Self:
        if self.min_frames and self.max_frames and self.min_frames > self.max_frames:
            raise ArgumentError("`min_frames` {} is more than `max_frames` {}", self.min_frames, self.max_frames)
        counts = self.model_fields_set & {"nframes", "num_frames", "min_frames", "max_frames"}
        if self.do_sample_frames is False and counts:
            raise ArgumentError("`{}` needs `do_sample_frames`", min(counts))
        return self

    def frame_size(self, spec: VisionSpec, height: int, width: int, frames: int) -> tuple[int, int]:
        most_in_frame = self.max_pixels
        if self.total_pixels is not None:
            share = max(self.total_pixels * spec.temporal_patch_size // frames, self.min_pixels or 1)
            most_in_frame = min(share, most_in_frame or _MOST_TOKENS_IN_FRAME * spec.token_side**2)
        counted_frames = frames if spec.family.has_timestamps else 1
        areas = self._areas(spec.video_areas(frames), most_in_frame, counted_frames)
        return self._exact_size(spec) or spec.fitted_size(height, width, areas, counted_frames)

    def source_rate(self, spec: VisionSpec, own_rate: float | None) -> float:
        """The rate of the video's frames. Without one of their own, they are taken to be sampled already."""
        if own_rate and self.sample_fps:
            raise ArgumentError("`sample_fps` is for a list of frames. This video has a rate of its own.")
        if own_rate and self.fps and self.do_sample_frames is False:
            raise ArgumentError("`fps` needs `do_sample_frames`.")
        return own_rate or self.sample_fps or self.fps or spec.videos.fps

    def window(self, length: int, rate: float) -> range:
        """The frames from `video_start` to `video_end`."""
        end = length if self.video_end is None else min(length, math.floor(self.video_end * rate) + 1)
        frames = range(math.ceil(self.video_start * rate), end)
        if not frames:
            raise ArgumentError(
                "No frame lies from `video_start` to `video_end`. The video has {:.2f} s.", length / rate
            )
        return frames

    def sampled(self, spec: VisionSpec, frames: range, rate: float, *, has_own_rate: bool) -> list[int]:
        """The indexes of the evenly spaced frames that the model is shown."""
        usual = spec.videos
        asks_by_rate = bool(self.fps or self.min_frames or self.max_frames)
        asks_to_sample = asks_by_rate or bool(self.nframes or self.num_frames or self.do_sample_frames)
        if self.do_sample_frames is False or not (asks_to_sample or usual.do_sample_frames):
            return list(frames)

        # qwen-vl-utils always samples whole groups of frames. transformers does so only for Qwen2-VL and Qwen2.5-VL.
        in_whole_groups = spec.family.samples_whole_groups or bool(self.nframes or self.min_frames or self.max_frames)
        step = spec.temporal_patch_size if in_whole_groups else 1
        if fixed := self.nframes or self.num_frames or (None if asks_by_rate else usual.num_frames):
            count = max(round(fixed / step), 1) * step
            require_within("chat_frames", count, Message("`video`"))
            if in_whole_groups and count > len(frames):
                raise ArgumentError("`video` has {} frames, so {} cannot be sampled.", len(frames), count)
        else:
            wanted_rate = self.fps or (usual.fps if has_own_rate else rate)
            count = self._count_by_rate(spec, len(frames), rate, wanted_rate, step)
            if has_own_rate or count < len(frames):  # A list that is shown whole loses no frame.
                count = max(count // step * step, 1)
        return np.linspace(frames[0], frames[-1], count).round().astype(int).tolist()

    def _count_by_rate(self, spec: VisionSpec, length: int, rate: float, wanted_rate: float, step: int) -> int:
        wanted = length if rate == wanted_rate else int(length / rate * wanted_rate)
        fewest = math.ceil((self.min_frames or spec.videos.min_frames) / step) * step
        most = self.max_frames or max(spec.videos.max_frames, self.min_frames or 0)
        return min(max(wanted, fewest), most, length)


IMAGE_OPTIONS = frozenset(ImageOptions.model_fields)
VIDEO_OPTIONS = frozenset(VideoOptions.model_fields)
