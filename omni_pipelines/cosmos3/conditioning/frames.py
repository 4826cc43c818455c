"""Loads and resizes conditioning frames, and builds the vision segment."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.media.file_kinds import group_frame_files
from omni_pipelines.media.fit import fit_video_frame, stretch
from omni_pipelines.media.read import read_videos
from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.values import broadcast
from omni_pipelines.spec.video_requests import VideoRequest

_LAST_IMAGE_FRAMES = 9  # The VAE is causal, so the last latent is still only if the frames before its own are too.


def open_videos(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[VideoReader]]:
    """The arguments as `resolve` takes them, and a reader for each video in `video`."""
    if arguments.get("video") is None:
        return dict(arguments), []
    video = group_frame_files(arguments["video"])
    return {**arguments, "video": video}, read_videos(video)


def opening_frames(request: VideoRequest, checkpoint: Checkpoint, video: VideoReader) -> list[Tensor]:
    """The frames that the kept latents depend on. With `strength`, all that are redrawn."""
    count, cause = request.num_frames, "num_frames"
    if request.strength is None:
        count = checkpoint.frames_in(request.kept_latent_frames[-1] + 1)
        cause = "condition_frame_indexes_vision"
    from_the_end = request.condition_video_keep == "last" or request.extend_by is not None
    frames = video.last(count) if from_the_end else islice(video.frames(), count)

    # A result that keeps its input's size is stretched back, so nothing is cropped.
    resize = stretch if request.keeps_size else partial(fit_video_frame, recipe=request.rules)
    resized = [resize(frame, request.height, request.width) for frame in frames]
    if len(resized) < count:
        raise ArgumentError("`video` has {} frames, but `{}` needs {}.", len(resized), cause, count)
    return resized


def with_endings(openings: list[list[Tensor]], endings: Sequence[Tensor], num_frames: int) -> list[list[Tensor]]:
    """Whole videos that hold their opening's last frame, and then cut to their ending."""
    videos = []
    for opening, ending in broadcast(openings or [[ending] for ending in endings], endings):
        held = opening + opening[-1:] * (num_frames - _LAST_IMAGE_FRAMES - len(opening))
        videos.append(held + [ending] * (num_frames - len(held)))
    return videos


def frames_on_grid(checkpoint: Checkpoint, count: int, subject: str, *, round_up: bool) -> int:
    """Rounds the length of a result, and says so. `subject` is what asked for `count`."""
    rounded = checkpoint.whole_frames(count, round_up=round_up)
    if rounded != count:
        stride = checkpoint.temporal_stride
        message = f"{subject} asks for {count} frames, but videos have {stride}k+1, so {rounded} are made."
        warnings.warn(message, stacklevel=2)
    return rounded


def vision_segment(
    checkpoint: Checkpoint,
    fps: float,
    noise: Tensor,
    given: Tensor | None = None,
    kept_frames: Iterable[int] | None = None,
) -> Segment:
    """The noise, with `kept_frames` taken from `given`, the video's first latents. By default all are kept."""
    latents, clean = noise, []
    if given is not None:
        clean = sorted(range(given.shape[2]) if kept_frames is None else kept_frames)
        latents = noise.clone()
        latents[:, :, clean] = given[:, :, clean].to(noise)
    stride = checkpoint.temporal_stride
    return Segment(latents, "vision", rate=fps / stride, stride=stride, clean_frames=frozenset(clean))
