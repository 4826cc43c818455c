"""Converts between ComfyUI's IMAGE, MASK and AUDIO and what pipelines take and return."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_pipelines import VideoOutput

Audio = dict[str, Any]  # "waveform" [batch, channels, samples], and "sample_rate"


def as_frames(image: Tensor | None) -> np.ndarray | None:
    """An IMAGE, [batch, height, width, channels], as an array, which pipelines read as channels-last.

    Filters leave values outside 0..1. ComfyUI clips them when it saves, where we would suspect another range.
    """
    return None if image is None else image.detach().cpu().float().clamp(0, 1).numpy()


def as_images(image: Tensor | None) -> list[np.ndarray] | None:
    frames = as_frames(image)
    return None if frames is None else list(frames)


def as_masks(mask: Tensor | None) -> list[np.ndarray] | None:
    """A MASK is [batch, height, width] or [height, width], with 1 where the image is redrawn."""
    return None if mask is None else as_images(mask.reshape(-1, *mask.shape[-2:], 1))


def as_tracks(audio: Audio | None) -> list[tuple[Tensor, int]] | None:
    return None if audio is None else [(samples, audio["sample_rate"]) for samples in audio["waveform"]]


def as_video(frames: Tensor, audio: Audio | None) -> VideoOutput:
    """A video together with its own audio."""
    if audio is None:
        return VideoOutput([as_frames(frames)])
    if len(audio["waveform"]) != 1:
        raise ValueError(f"`audio` should be one track (got a batch of {len(audio['waveform'])}).")
    return VideoOutput([as_frames(frames)], audio["waveform"], sample_rate=audio["sample_rate"])


def to_image(images: Sequence[Image.Image]) -> Tensor:
    """ComfyUI truncates floats when it saves. These are rounded already, so its files have the library's pixels."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).float().div_(255)


def to_audio(output: VideoOutput) -> Audio | None:
    if output.audio is None:
        return None
    return {"waveform": output.audio.float().cpu(), "sample_rate": output.sample_rate}
