"""Videos that come as a list with an image file for each frame."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from omni_pipelines.media.inline import as_source
from omni_pipelines.media.read import read_image
from omni_pipelines.media.video_reader import Shown, VideoReader


class FrameList(VideoReader):
    """Only the frames that are sampled get decoded, one at a time."""

    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = sources
        self.fps = None

    def _shown(self) -> Iterable[Shown]:
        return (Shown(partial(_read_frame, source)) for source in self.sources)


def frame_list(sources: object) -> FrameList | None:
    """None for anything but a list of paths, URLs or bytes."""
    if not isinstance(sources, list | tuple) or not sources:
        return None
    return FrameList(sources) if isinstance(sources[0], str | bytes | os.PathLike) else None


def _read_frame(source: Any) -> Tensor:
    with as_source(source, "video") as readable:
        return read_image(readable, "video")
