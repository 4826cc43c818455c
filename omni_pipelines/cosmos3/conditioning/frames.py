"""Loads and resizes conditioning frames, and builds the vision segment."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.media.file_kinds import group_frame_files
from omni_pipelines.media.fit import fit, fit_video_frame, stretch
from omni_pipelines.media.read import read_image, read_videos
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


def kept_latent_frames(request: VideoRequest) -> list[int]:
    """Those that come from `image` or `video`."""
    if request.image is not None:
        return [0]
    usual = () if request.video is None or request.strength is not None else (0, 1)
    return sorted(set(request.condition_frame_indexes_vision or usual))


def fitted_images(request: VideoRequest, name: str) -> list[Tensor]:
    """The images of the argument `image` or `last_image`, at the model's size."""
    return [fit(read_image(source, name), request.height, request.width) for source in getattr(request, name) or ()]


def opening_frames(request: VideoRequest, checkpoint: Checkpoint, video: VideoReader) -> list[Tensor]:
    """The frames that the kept latents depend on. With `strength`, all that are redrawn."""
    if request.strength is not None:
        return _frames_of(request, video, request.num_frames, "num_frames")
    count = kept_latent_frames(request)[-1] * checkpoint.temporal_stride + 1
    return _frames_of(request, video, count, "condition_frame_indexes_vision")


def with_endings(openings: list[list[Tensor]], endings: Sequence[Tensor], num_frames: int) -> list[list[Tensor]]:
    """Whole videos that hold their opening's last frame, and then cut to their ending."""
    videos = []
    for opening, ending in broadcast(openings or [[ending] for ending in endings], endings):
        held = opening + opening[-1:] * (num_frames - _LAST_IMAGE_FRAMES - len(opening))
        videos.append(held + [ending] * (num_frames - len(held)))
    return videos


def _for_the_model(request: VideoRequest, frame: Tensor) -> Tensor:
    if request.keeps_size:  # The result is stretched back, so nothing is cropped.
        return stretch(frame, request.height, request.width)
    return fit_video_frame(frame, request.height, request.width, request.rules)


def _frames_of(request: VideoRequest, video: VideoReader, count: int, cause: str) -> list[Tensor]:
    from_the_end = request.condition_video_keep == "last" or request.extend_by is not None
    frames = video.last(count) if from_the_end else islice(video.frames(), count)
    fitted = [_for_the_model(request, frame) for frame in frames]
    if len(fitted) < count:
        raise ArgumentError("`video` has {} frames, but `{}` needs {}.", len(fitted), cause, count)
    return fitted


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
