"""Reads the pictures and clips in a chat's messages, in the forms of transformers, qwen-vl-utils and OpenAI."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from omni_models.vision.spec import Areas, VisionSpec
from omni_pipelines.media.clip import Clip
from omni_pipelines.media.fit import stretch
from omni_pipelines.media.inline import as_source
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.arguments import Arguments, Count, Real
from omni_pipelines.spec.limits import limit, require_within

_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}
_SOURCE_KEYS = ("image", "image_url", "video", "video_url", "url", "path", "base64")
_FEWEST_FRAMES, _MOST_FRAMES = 4, 768
_LOW_DETAIL_PIXELS = 512 * 512


class _PictureOptions(Arguments):
    detail: Literal["auto", "low", "high"] = "auto"
    min_pixels: Count | None = None  # in a frame
    max_pixels: Count | None = None

    def areas(self, usual: Areas, frames: int = 1) -> Areas:
        most_in_frame = self.max_pixels or (_LOW_DETAIL_PIXELS if self.detail == "low" else None)
        least = self.min_pixels * frames if self.min_pixels else usual.least
        most = most_in_frame * frames if most_in_frame else max(least, usual.most)
        if self.min_pixels and least > most:
            raise ValueError(f"`min_pixels` {self.min_pixels:,} is more than `max_pixels` {most_in_frame:,}.")
        return Areas(min(least, most), most)


class _ClipOptions(_PictureOptions):
    fps: Annotated[Real, Field(ge=0.001, le=1000)] = 2.0  # frames that the model sees of each second


@dataclass(frozen=True, eq=False)
class Media:
    """A picture or a clip, at the size that the tower takes."""

    frames: Tensor  # uint8 [frames, 3, height, width], in whole groups of frames
    seconds: tuple[float, ...] | None = None  # for a clip, the time of each group
    seconds_per_group: float = 0.0

    @property
    def pixels(self) -> int:
        return self.frames[:, 0].numel()

    @cached_property
    def digest(self) -> bytes:
        """Covers all that its tokens' K/V depends on, and never where it came from."""
        frames = self.frames[:1] if self.seconds is None else self.frames
        digest = hashlib.sha256(repr((self.frames.shape, self.seconds, self.seconds_per_group)).encode())
        digest.update(frames.contiguous().numpy().data)
        return digest.digest()


def kind_of(part: Any) -> str | None:
    """Either "image" or "video", or None for any other part."""
    if not isinstance(part, Mapping):
        return None
    if "type" in part:
        return _KINDS.get(str(part["type"]))
    return next((_KINDS[key] for key in part if key in _KINDS), None)


def read_part(part: Mapping[str, Any], spec: VisionSpec, pixels_before: int) -> Media:
    """`pixels_before` is what the chat's earlier media count towards the limit."""
    kind = str(kind_of(part))
    source, options = _source_and_options(part, kind)
    with as_source(source, kind) as readable:
        if kind == "image":
            return _picture(readable, _PictureOptions.check(options), spec, pixels_before)
        return _clip(readable, _ClipOptions.check(options), spec, pixels_before)


def _source_and_options(part: Mapping[str, Any], kind: str) -> tuple[Any, dict[str, Any]]:
    options = {key: value for key, value in part.items() if key != "type" and value is not None}
    keys = [key for key in _SOURCE_KEYS if key in options]
    if len(keys) != 1:
        raise ValueError(f"A part of the type {kind} needs exactly one of `{kind}`, `{kind}_url`, `url` and `path`.")
    source = options.pop(keys[0])
    if keys[0].endswith("_url") and isinstance(source, Mapping):  # OpenAI's form
        return _source_and_options({**source, **options}, kind)
    if keys[0] == "base64" and not str(source).startswith("data:"):
        return f"data:;base64,{source}", options
    return source, options


def _picture(source: Any, options: _PictureOptions, spec: VisionSpec, pixels_before: int) -> Media:
    frame = read_image(source)
    size = spec.fitted_size(frame.shape[1], frame.shape[2], options.areas(spec.picture_areas))
    require_within("chat_pixels", pixels_before + spec.temporal_patch_size * math.prod(size), "The chat")
    return Media(stretch(frame, *size).expand(spec.temporal_patch_size, -1, -1, -1))


def _clip(source: Any, options: _ClipOptions, spec: VisionSpec, pixels_before: int) -> Media:
    clip = read_video(source)
    rate = clip.fps or options.fps  # Frames that have no rate are all shown.
    indexes, length = _sampled_frames(clip, rate, options.fps)
    group = spec.temporal_patch_size
    seconds_per_group = group * length / rate / len(indexes)
    indexes += indexes[-1:] * (-len(indexes) % group)

    counted_frames = len(indexes) if spec.family.has_timestamps else 1
    size = spec.fitted_size(*clip.size, options.areas(spec.clip_areas, counted_frames), counted_frames)
    require_within("chat_pixels", pixels_before + len(indexes) * math.prod(size), "The chat")
    frames = torch.stack([stretch(frame, *size) for frame in clip.at(indexes)])
    ends = zip(indexes[::group], indexes[group - 1 :: group], strict=True)
    return Media(frames, tuple((first / rate + last / rate) / 2 for first, last in ends), seconds_per_group)


def _sampled_frames(clip: Clip, rate: float, wanted_rate: float) -> tuple[list[int], int]:
    """The indexes of evenly spaced frames, and the clip's length."""
    length = clip.length(at_most=limit("chat_frames") + 1)
    require_within("chat_frames", length, "`video`")
    wanted = length if rate == wanted_rate else int(length / rate * wanted_rate)
    count = min(max(wanted, _FEWEST_FRAMES), _MOST_FRAMES, length)
    return np.linspace(0, length - 1, count).round().astype(int).tolist(), length
