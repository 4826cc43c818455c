"""The frames and the audio that a video is given, at the size and the rate of the call."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from omni_pipelines.media.clip import Clip
from omni_pipelines.media.fit import fit, fit_video_frame, stretch
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.media.sound import has_sound, read_sound
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.clip_requests import VideoRequest

_LAST_IMAGE_FRAMES = 9  # The VAE is causal, so the last latent is still only if the frames before its own are too.
_MOST_SPEED_CHANGE = 16


def kept_latent_frames(request: VideoRequest) -> list[int]:
    """Those that come from `image` or `video`."""
    if request.image is not None:
        return [0]
    usual = () if request.video is None or request.strength is not None else (0, 1)
    return sorted(set(request.condition_frame_indexes_vision or usual))


def opening_frames(request: VideoRequest, checkpoint: Checkpoint) -> list[list[Tensor]]:
    """For each input, the frames that the kept latents depend on. With `strength`, all that are redrawn."""
    if request.image is not None:
        return [[fit(read_image(source), request.height, request.width)] for source in request.image]
    if request.video is None:
        return []
    clips = [read_video(source) for source in request.video]
    if request.strength is not None:
        return [_frames_of(request, clip, request.num_frames, "num_frames") for clip in clips]
    count = kept_latent_frames(request)[-1] * checkpoint.temporal_stride + 1
    return [_frames_of(request, clip, count, "condition_frame_indexes_vision") for clip in clips]


def with_endings(request: VideoRequest, openings: list[list[Tensor]], num_frames: int) -> list[list[Tensor]]:
    """Whole clips that hold their opening's last frame, and then cut to `last_image`."""
    endings = [fit(read_image(source, "last_image"), request.height, request.width) for source in request.last_image]
    count = max(len(openings), len(endings))
    clips = []
    for index in range(count):
        ending = endings[index % len(endings)]
        opening = openings[index % len(openings)] if openings else [ending]
        held = opening + opening[-1:] * (num_frames - _LAST_IMAGE_FRAMES - len(opening))
        clips.append(held + [ending] * (num_frames - len(held)))
    return clips


def source_audio(request: VideoRequest, source: Any, rate: int, num_frames: int) -> Tensor:
    """[2, samples] of a `video`, or silence. At another `fps` it changes its speed with the frames, to stay in step."""
    length = round(num_frames / request.fps * rate)
    if not has_sound(source):
        return torch.zeros(2, length)
    own_fps = read_video(source).fps or request.fps
    if max(own_fps / request.fps, request.fps / own_fps) > _MOST_SPEED_CHANGE:
        raise ValueError(f"`fps` {request.fps:g} is too far from the {own_fps:g} of `video` for its audio to follow.")
    return read_sound(source, round(rate * own_fps / request.fps), length, "video")


def _for_the_model(request: VideoRequest, frame: Tensor) -> Tensor:
    if request.keeps_size:  # The result is stretched back, so nothing is cropped.
        return stretch(frame, request.height, request.width)
    return fit_video_frame(frame, request.height, request.width, request.rules)


def _frames_of(request: VideoRequest, clip: Clip, count: int, cause: str) -> list[Tensor]:
    from_the_end = request.condition_video_keep == "last" or request.extend_by is not None
    frames = clip.last(count) if from_the_end else islice(clip.frames(), count)
    fitted = [_for_the_model(request, frame) for frame in frames]
    if len(fitted) < count:
        raise ValueError(f"`video` has {len(fitted)} frames, but `{cause}` needs {count}.")
    return fitted
