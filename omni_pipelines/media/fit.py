"""Brings a frame to the size of the output, the same way for images and videos."""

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
    """The filters that diffusers uses for videos, which round differently from its filter for images."""
    if frame.is_floating_point():
        return F.interpolate(frame[None], (height, width))[0]
    return stretch(frame, height, width, Image.Resampling.BILINEAR)


def stretch(frame: Tensor, height: int, width: int, resample: Image.Resampling = Image.Resampling.BICUBIC) -> Tensor:
    """To uint8 at exactly this size, with one of Pillow's filters. Nothing is cropped."""
    as_bytes = frame.round().to(torch.uint8) if frame.is_floating_point() else frame
    image = Image.fromarray(as_bytes.permute(1, 2, 0).cpu().numpy()).resize((width, height), resample)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def interpolated(frames: Tensor, height: int, width: int) -> Tensor:
    """Float [frames, 3, height, width] at exactly this size, on their own device. The filter overshoots a little."""
    return F.interpolate(frames, (height, width), mode="bicubic", antialias=True)


def fit(frame: Tensor, height: int, width: int) -> Tensor:
    """Scale until the output is covered, then keep the middle. Nothing is stretched."""
    return _cover(frame, height, width, _resize)


def fit_as_diffusers_video(frame: Tensor, height: int, width: int) -> Tensor:
    """Like `fit`, with diffusers' filters. If the aspect ratios match, the result equals that of diffusers."""
    if frame.shape[1] * width == frame.shape[2] * height:
        return stretch_as_diffusers_video(frame, height, width)
    return _cover(frame, height, width, stretch_as_diffusers_video)


def fit_video_frame(frame: Tensor, height: int, width: int, recipe: Recipe) -> Tensor:
    resize = fit_as_diffusers_video if recipe.resizes_as_diffusers else fit
    return resize(frame, height, width)


def _cover(frame: Tensor, height: int, width: int, resize: Resize) -> Tensor:
    scale = max(height / frame.shape[1], width / frame.shape[2])
    # Crop a long, thin frame first. Otherwise it would be scaled to many times the size of the output.
    for axis, wanted in ((1, height), (2, width)):
        spare = frame.shape[axis] - math.ceil(_MOST_OVERHANG * wanted / scale)
        if spare > 1:
            margin = spare // 2
            frame = frame.narrow(axis, margin, frame.shape[axis] - 2 * margin)
    scaled_height = math.ceil(scale * frame.shape[1])
    scaled_width = math.ceil(scale * frame.shape[2])
    top = round((scaled_height - height) / 2)
    left = round((scaled_width - width) / 2)
    return resize(frame, scaled_height, scaled_width)[:, top : top + height, left : left + width]


def as_vae_input(frames: Iterable[Tensor]) -> Tensor:
    """Frames from 0 to 255 to [1, 3, frames, height, width] in -1..1."""
    return torch.stack([frame.float() for frame in frames], 1)[None].div_(127.5).sub_(1)
