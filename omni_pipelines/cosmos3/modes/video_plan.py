"""The plan of a call that generates, redraws or extends a video."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from omni_pipelines.cosmos3.conditioning.frames import opening_frames
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.video_requests import VideoRequest


@dataclass(frozen=True, kw_only=True, repr=False)
class VideoPlan(Plan[VideoRequest]):
    videos: Sequence[VideoReader]  # They are open, and their frames are decoded when they are needed.
    images: Sequence[Tensor] = ()
    last_images: Sequence[Tensor] = ()
    kept_frames: Sequence[int] = ()  # the latent frames that come from those
    overlap: int = 0  # the frames that a chunk of an extension takes from what came before

    def opening_frames(self) -> list[list[Tensor]]:
        if self.images:
            return [[image] for image in self.images]
        return [opening_frames(self.request, self.checkpoint, video) for video in self.videos]
