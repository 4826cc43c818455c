"""Reads the images and videos in a chat's messages, in the forms of transformers, qwen-vl-utils and OpenAI."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from omni_models.vision.preprocessing import ImageProcessing
from omni_models.vision.spec import VisionSpec
from omni_pipelines.media.fit import stretch
from omni_pipelines.media.inline import as_source
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.media.video_reader import Shown, VideoReader
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import limit, require_within
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.part_options import ImageOptions, VideoOptions

_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}
_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64")
_JOINED_FRAMES = "data:video/jpeg;base64,"  # vLLM's form for the frames that a client has sampled


@dataclass(frozen=True, eq=False)
class Media:
    """An image or a video, at the size that the tower takes."""

    frames: Tensor  # uint8 [frames, 3, height, width], in whole groups of frames
    processing: ImageProcessing
    seconds: tuple[float, ...] | None = None  # for a video, the time of each group
    seconds_per_group: float = 0.0

    @cached_property
    def digest(self) -> bytes:
        """Covers all that its tokens' K/V depends on, and never where it came from."""
        frames = self.frames[:1] if self.seconds is None else self.frames
        digest = hashlib.sha256(repr((self.frames.shape, self.seconds, self.seconds_per_group)).encode())
        digest.update(frames.contiguous().numpy().data)
        return digest.digest()


def kind_of(part: object) -> str | None:
    """Either "image" or "video", or None for any other part."""
    if not isinstance(part, Mapping):
        return None
    if "type" in part:
        return _KINDS.get(str(part["type"]))
    return next((_KINDS[key] for key in part if key in _KINDS), None)


def frame_urls(url: object) -> list[str] | None:
    """A data URL for each of the frames that are joined in `url`. None for any other source."""
    if not isinstance(url, str) or not url.startswith(_JOINED_FRAMES):
        return None
    require_within("chat_frames", url.count(","), Message("`video`"))
    return [f"data:image/jpeg;base64,{frame}" for frame in url.removeprefix(_JOINED_FRAMES).split(",")]


class PartReader:
    """Reads one chat's media. Each is counted against the limits before its frames are resized."""

    def __init__(self, spec: VisionSpec, max_positions: int) -> None:
        self.spec = spec
        self.max_positions = max_positions
        self._pixels = 0

    def read(self, part: Mapping[str, Any]) -> Media:
        kind = str(kind_of(part))
        source, options = _source_and_options(part, kind)
        if kind == "image":
            return self._image(source, ImageOptions.check(options))
        video_options = VideoOptions.check(options)
        source = frame_urls(source) or source
        if isinstance(source, list | tuple) and source and isinstance(source[0], str | bytes | os.PathLike):
            return self._video(_FrameFiles(source), video_options)
        with as_source(source, kind) as readable:
            return self._video(read_video(readable), video_options)

    def _image(self, source: Any, options: ImageOptions) -> Media:
        spec, group = self.spec, self.spec.temporal_patch_size
        frame = _read_frame(source, "image")
        size = options.image_size(spec, frame.shape[1], frame.shape[2])
        self._count(group, size)
        return Media(stretch(frame, *size, spec.images.resample).expand(group, -1, -1, -1), spec.images)

    def _video(self, video: VideoReader, options: VideoOptions) -> Media:
        spec, group = self.spec, self.spec.temporal_patch_size
        rate = options.source_rate(spec, video.fps)
        length = video.length(at_most=limit("chat_frames") + 1)
        require_within("chat_frames", length, Message("`video`"))
        window = options.window(length, rate)
        indexes = options.sampled(spec, window, rate, has_own_rate=bool(video.fps))
        seconds_per_group = group * len(window) / rate / len(indexes)
        indexes += indexes[-1:] * (-len(indexes) % group)

        size = options.frame_size(spec, *video.size, len(indexes))
        self._count(len(indexes), size)
        frames = torch.stack([stretch(frame, *size, spec.videos.resample) for frame in video.at(indexes)])
        ends = zip(indexes[::group], indexes[group - 1 :: group], strict=True)
        seconds = tuple((first / rate + last / rate) / 2 for first, last in ends)
        return Media(frames, spec.videos, seconds, seconds_per_group)

    def _count(self, frames: int, size: tuple[int, int]) -> None:
        self._pixels += frames * math.prod(size)
        tokens = self._pixels // (self.spec.temporal_patch_size * self.spec.token_side**2)
        if tokens > self.max_positions:
            raise ContextLengthError(
                "The chat's images and videos need {:,} tokens, which is more than the model's {:,} positions. "
                "A part's `max_pixels` gives it fewer tokens.",
                tokens,
                self.max_positions,
            )
        require_within("chat_pixels", self._pixels, "The chat")


class _FrameFiles(VideoReader):
    """A video with an image file for each frame. Only the frames that are sampled get decoded, one at a time."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = sources

    def _shown(self) -> Iterable[Shown]:
        return (Shown(partial(_read_frame, source, "video")) for source in self.sources)


def _read_frame(source: Any, name: str) -> Tensor:
    with as_source(source, name) as readable:
        return read_image(readable, name)


def _source_and_options(part: Mapping[str, Any], kind: str) -> tuple[Any, dict[str, Any]]:
    options = {key: value for key, value in part.items() if key != "type" and value is not None}
    keys = [key for key in _SOURCE_KEYS if key in options]
    if len(keys) != 1:
        allowed = (kind, f"{kind}_url", "url", "path", "base64")
        raise ArgumentError("A part of the type `{}` needs exactly one of the keys {}.", kind, ", ".join(allowed))
    source = options.pop(keys[0])
    if keys[0].endswith("_url") and isinstance(source, Mapping):  # OpenAI's form
        return _source_and_options({**source, **options}, kind)
    if keys[0] == "base64" and not str(source).startswith("data:"):
        return f"data:;base64,{source}", options
    return source, options
