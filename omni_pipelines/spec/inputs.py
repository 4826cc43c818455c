"""Splits an `image` or `video` argument into its images or videos. A pipeline's output may stand for either."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral
from typing import Any

from PIL import Image

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path

USUAL_SAMPLE_RATE = 48_000  # of every published checkpoint
_LATENTS = "holds latents, not pixels; make it with another `output_type`"


@dataclass(frozen=True)
class TimedFrames:
    """A video of a `VideoOutput`, which knows its frame rate and its audio as a file does."""

    frames: Any
    fps: float | None
    audio: tuple[Any, int] | None = None  # the samples and their rate


def recorded(source: Any) -> str:
    """An input that is no file is still recorded, or the saved settings would describe another mode."""
    return str(source) if is_path(source) else "<not from a file>"


def is_image_in_memory(source: Any) -> bool:
    is_image_output = isinstance(source, Mapping) and "images" in source
    return is_image_output or isinstance(source, Image.Image) or getattr(source, "ndim", 0) in (2, 3)


def images_in(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [image for item in value for image in (images_in(item) if isinstance(item, Mapping) else [item])]
    if not isinstance(value, Mapping):
        return [value]
    if "images" not in value:
        raise ArgumentError("should be an image; of a video, pass one frame, such as `result.frames[0][-1]`")
    if getattr(value["images"], "ndim", 0) == 5:
        raise ArgumentError(_LATENTS)
    return list(value["images"])


def videos_in(value: Any) -> list[Any]:
    """A list may hold the frames of one video, or several videos. For a list of files, see `group_frame_files`."""
    if isinstance(value, Mapping):
        return _videos_of_output(value)
    if not isinstance(value, list | tuple):
        is_batch = getattr(value, "ndim", 0) == 5
        return list(value) if is_batch else [value]
    if not value or is_image_in_memory(value[0]):
        return [value]
    return [video for item in value for video in (_videos_of_output(item) if isinstance(item, Mapping) else [item])]


def _videos_of_output(output: Mapping[str, Any]) -> list[Any]:
    if "video" in output:  # diffusers' output, which has one video
        audio = (output["sound"], USUAL_SAMPLE_RATE) if "sound" in output else None
        return [TimedFrames(output["video"], None, audio)]
    if "frames" not in output:
        raise ArgumentError("should be a path, frames or a video pipeline's output; an image goes in `image`")
    if output.get("output_type") == "latent":
        raise ArgumentError(_LATENTS)
    tracks = [(samples, output["sample_rate"]) for samples in output.get("audio", ())]
    pairs = zip_longest(output["frames"], tracks)
    return [video if is_path(video) else TimedFrames(video, output.get("fps"), audio) for video, audio in pairs]


def audios_in(value: Any) -> list[Any]:
    """A list has one for each prompt, and a tuple is samples with their rate."""
    tracks = value if isinstance(value, list) else [value]
    for audio in tracks:
        if isinstance(audio, tuple) and not (
            len(audio) == 2 and isinstance(audio[1], Integral) and 0 < int(audio[1]) < 2**20
        ):
            raise ValueError("should be a file, samples, or (samples, their rate in Hz)")
    return tracks
