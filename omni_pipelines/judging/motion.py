"""A judge without a model, for transfer: how much of a video's motion is also in its source."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.judging.samples import Brief, Sample
from omni_pipelines.media.controls import opencv
from omni_pipelines.media.fit import fit
from omni_pipelines.media.read import read_video
from omni_pipelines.spec.errors import ArgumentError

MOTION = "motion"

# The figures are those of NVIDIA's Cosmos Evaluator.
_BLUR = 7  # the side of the Gaussian kernel
_LEAST_CHANGE = 10  # in grey levels
_SPECK = 3  # What is narrower than this is noise.
_REACH = 7  # in pixels. Motion this near to the source's is not invented.


class MotionScorer:
    """1 minus the share of the moving pixels that are far from any that moves in the source."""

    def __init__(self) -> None:
        opencv()  # If it is missing, say so before any work.

    def check(self, brief: Brief) -> None:
        if brief.source is None:
            raise ArgumentError(
                "The motion judge compares a video with its source, and this sample has none. In a call or a job, "
                "that is `video` or the first of `controls`."
            )

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        return [_score(sample) for sample in samples]


def _score(sample: Sample) -> float:
    video, source = sample.video, read_video(sample.brief.source, "sources")
    length = video.length()
    if length < 2:
        raise ArgumentError("The motion judge is for videos, and this sample has one frame.")
    if (given := source.length(at_most=length)) < length:
        raise ArgumentError("The motion judge has only {} frames of the source for a video of {}.", given, length)

    # As in transfer, the frames are paired one by one, and the source is scaled and cropped to the video's size.
    source_frames = (fit(frame, *video.size) for frame in source.frames())
    moving = invented = 0
    for own, wanted in zip(_moving_pixels(video.frames()), _moving_pixels(source_frames), strict=False):
        moving += int(np.count_nonzero(own))
        invented += int(np.count_nonzero(own > _widened(wanted)))
    return 1 - invented / max(moving, 1)


def _moving_pixels(frames: Iterable[Tensor]) -> Iterator[np.ndarray]:
    """For each frame after the first, a mask of 0 and 1."""
    cv2 = opencv()
    pixels = (frame.float().round().to(torch.uint8).permute(1, 2, 0).contiguous().numpy() for frame in frames)
    for before, after in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in pixels):
        change = cv2.GaussianBlur(cv2.absdiff(before, after), (_BLUR, _BLUR), 0)
        mask = (change > _LEAST_CHANGE).astype(np.uint8)
        yield cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((_SPECK, _SPECK), np.uint8))


def _widened(mask: np.ndarray) -> np.ndarray:
    offsets = np.arange(-_REACH, _REACH + 1)
    disc = np.hypot(offsets[:, None], offsets) <= _REACH
    return opencv().dilate(mask, disc.astype(np.uint8))
