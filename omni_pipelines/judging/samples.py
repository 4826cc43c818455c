"""What a `Judge` hands to the model that does its scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from torch import Tensor

from omni_pipelines.media.file_kinds import is_image
from omni_pipelines.media.pixels import to_pil
from omni_pipelines.media.read import existing_file, read_image, read_video
from omni_pipelines.media.video_reader import FramesInMemory, VideoReader
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.inputs import images_in, videos_in


@dataclass(frozen=True)
class Brief:
    """What a sample was to show. This is known before the sample is rendered."""

    prompt: str
    labels: Mapping[str, Any] = field(default_factory=dict)
    source: Any = None  # the video that it was to follow


@dataclass(frozen=True)
class Sample:
    brief: Brief
    video: VideoReader  # An image is a video of one frame.
    is_video: bool
    file: Path | None = None  # of a video, if that states its own rate

    def spaced_frames(self, most: int) -> list[Tensor]:
        """Up to this many evenly spaced frames, with the first and the last among them."""
        length = self.video.length()
        indexes = np.linspace(0, length - 1, min(most, length)).round().astype(int)
        return list(self.video.at(indexes.tolist()))


class Scorer(Protocol):
    def check(self, brief: Brief) -> None:
        """Raises an `ArgumentError` if no sample with this brief could be scored."""

    def scores(self, samples: Sequence[Sample]) -> list[float]: ...


def split_samples(samples: Any) -> list[Any]:
    """Each image or video of a list or of a pipeline's output. A lone image or file is a list of one."""
    if isinstance(samples, Mapping):
        return images_in(samples) if "images" in samples else videos_in(samples)
    if isinstance(samples, str | Path | Image.Image) or getattr(samples, "ndim", None) in (2, 3):
        return [samples]
    if not isinstance(samples, Sequence | np.ndarray | Tensor):
        raise ArgumentError("`samples` should be a list of images or videos (got a {}).", type(samples).__name__)
    return list(samples)


def open_sample(media: Any, brief: Brief, fps: float | None) -> Sample:
    """`fps` is for frames that come without a rate."""
    if is_path(media):
        media = existing_file(media, "samples")
    if is_image(media):
        return Sample(brief, FramesInMemory([read_image(media, "samples")]), is_video=False)
    video = read_video(media, "samples")
    file = media if isinstance(media, Path) and video.fps else None
    video.fps = video.fps or fps
    return Sample(brief, video, is_video=True, file=file)


def as_pil(frame: Tensor) -> Image.Image:
    return to_pil(frame[None] / 255)[0]
