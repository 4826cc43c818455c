"""Brings a frame to the size of the output, the same way for pictures and clips."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omni_pipelines.spec.recipes import Recipe

Resize = Callable[[Tensor, int, int], Tensor]
_MOST_OVERHANG = 8


def _resize(frame: Tensor, height: int, width: int) -> Tensor:
    resized = F.interpolate(frame[None].float(), (height, width), mode="bilinear", antialias=True)[0]
    return resized.round().clamp(0, 255).to(torch.uint8)


def stretch_as_diffusers_video(frame: Tensor, height: int, width: int) -> Tensor:
    """The filters that diffusers uses for clips, which round differently from its filter for pictures."""
    if frame.is_floating_point():
        return F.interpolate(frame[None], (height, width))[0]
    image = Image.fromarray(frame.permute(1, 2, 0).numpy()).resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def fit(frame: Tensor, height: int, width: int) -> Tensor:
    """Scale until the output is covered, then keep the middle. Nothing is stretched."""
    return _cover(frame, height, width, _resize)


def fit_as_diffusers_video(frame: Tensor, height: int, width: int) -> Tensor:
    """The same, with diffusers' numbers wherever diffusers does not stretch."""
    if frame.shape[1] * width == frame.shape[2] * height:
        return stretch_as_diffusers_video(frame, height, width)
    return _cover(frame, height, width, stretch_as_diffusers_video)


def fit_video_frame(frame: Tensor, height: int, width: int, recipe: Recipe) -> Tensor:
    resize = fit_as_diffusers_video if recipe.resizes_as_diffusers else fit
    return resize(frame, height, width)


def _cover(frame: Tensor, height: int, width: int, resize: Resize) -> Tensor:
    scale = max(height / frame.shape[1], width / frame.shape[2])
    for axis, wanted in ((1, height), (2, width)):  # a strip would be scaled to many times the output
        if (spare := frame.shape[axis] - math.ceil(_MOST_OVERHANG * wanted / scale)) > 1:
            frame = frame.narrow(axis, spare // 2, frame.shape[axis] - spare // 2 * 2)
    covered = math.ceil(scale * frame.shape[1]), math.ceil(scale * frame.shape[2])
    top, left = round((covered[0] - height) / 2), round((covered[1] - width) / 2)
    return resize(frame, *covered)[:, top : top + height, left : left + width]


def as_vae_input(frames: Iterable[Tensor]) -> Tensor:
    """Frames from 0 to 255 to [1, 3, frames, height, width] in -1..1."""
    return torch.stack([frame.float() for frame in frames], 1)[None].div_(127.5).sub_(1)
