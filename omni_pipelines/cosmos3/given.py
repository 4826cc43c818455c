"""The frames that a clip starts from, at the size of the output."""

from torch import Tensor

from omni_pipelines.media.clip import Clip
from omni_pipelines.media.fit import fit, fit_video_frame
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import VideoRequest


def kept_latent_frames(request: VideoRequest) -> list[int]:
    if request.image is not None:
        return [0]
    return [] if request.video is None else sorted(set(request.condition_frame_indexes_vision or (0, 1)))


def opening_frames(request: VideoRequest, checkpoint: Checkpoint) -> list[list[Tensor]]:
    """For each input, only the frames that the kept latents depend on."""
    if request.image is not None:
        return [[fit(read_image(source), request.height, request.width)] for source in request.image]
    if request.video is None:
        return []
    count = kept_latent_frames(request)[-1] * checkpoint.temporal_stride + 1
    return [_frames_of(request, read_video(source), count) for source in request.video]


def _frames_of(request: VideoRequest, clip: Clip, count: int) -> list[Tensor]:
    frames = clip.last(count) if request.condition_video_keep == "last" else clip.first(count)
    if len(frames) < count:
        raise ValueError(f"`video` has {len(frames)} frames, but `condition_frame_indexes_vision` needs {count}.")
    return [fit_video_frame(frame, request.height, request.width, request.rules) for frame in frames]
