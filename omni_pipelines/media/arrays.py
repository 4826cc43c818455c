"""Turns arrays and tensors into frames, whatever their layout and range."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.spec.errors import ArgumentError

_ROUNDING = 1e-3
_MOST_OVERSHOOT = 0.1  # by which a resampling filter leaves the range from 0 to 1
_SURELY_SIGNED = -0.25
_MOST_STANDARDIZED = 8  # No pixel lies this many standard deviations above a data set's mean.


def frames_of_array(source: Any, name: str, *, one_frame: bool) -> Tensor:
    """Returns [frames, 3 or 4, height, width]. The fourth channel is alpha.

    Arrays are read as channels-last and tensors as channels-first, unless only the other layout fits the shape.
    """
    if not isinstance(source, np.ndarray | Tensor):
        raise ArgumentError(
            "`{}` should be a path, PIL images, an array or a tensor (got {}).", name, type(source).__name__
        )
    if isinstance(source, Tensor):
        frames = source.detach().cpu()
    elif source.dtype.kind not in "biuf":
        raise ArgumentError("`{}` should hold numbers (got an array of {}).", name, source.dtype)
    else:
        native_dtype = source.dtype.newbyteorder("=")
        frames = torch.from_numpy(source.astype(native_dtype))
    if one_frame:
        frames = frames[None]
    if frames.ndim == 3:  # grey, without a channel axis
        frames = frames[:, None]
    elif frames.ndim == 4:
        fits_channels_last = frames.shape[-1] <= 4
        fits_channels_first = frames.shape[1] <= 4
        if fits_channels_last and (isinstance(source, np.ndarray) or not fits_channels_first):
            frames = frames.permute(0, 3, 1, 2)
    if frames.ndim != 4 or frames.shape[1] > 4 or not frames.numel():
        raise ArgumentError("`{}` should hold grey, RGB or RGBA pixels (got the shape {}).", name, list(source.shape))

    has_alpha = frames.shape[1] in (2, 4)
    if not has_alpha:
        return _scaled(frames, name).expand(-1, 3, -1, -1)
    colour = _scaled(frames[:, :-1], name).expand(-1, 3, -1, -1)
    return torch.cat([colour, _scaled(frames[:, -1:], name)], 1)


def on_white(frame: Tensor) -> Tensor:
    """[3 or 4, height, width] to [3, height, width]."""
    colour, alpha = frame[:3], frame[3:]
    if (alpha == 255).all():
        return colour
    opacity = alpha / 255
    return colour * opacity + 255 * (1 - opacity)


def _scaled(values: Tensor, name: str) -> Tensor:
    """Scales to 0..255. The source's range is inferred from its dtype and its extreme values."""
    if values.dtype == torch.uint8:
        return values
    if values.dtype == torch.uint16:
        return values.float() / 257
    fractional = values.is_floating_point() or values.dtype == torch.bool
    values = values.float()
    low, high = map(float, values.aminmax())
    if fractional and low >= -1.5 and high <= 1.5:  # filters overshoot a little, so the ends are not exact
        return _scaled_fractions(values, low, high, name)
    is_standardized = high < _MOST_STANDARDIZED and bool(values.frac().any())
    if low >= -8 and high <= 263 and not is_standardized:
        return values.clamp(0, 255)
    raise ArgumentError("`{}` should run from 0 to 1, -1 to 1 or 0 to 255 (got {:g} to {:g}).", name, low, high)


def _scaled_fractions(values: Tensor, low: float, high: float, name: str) -> Tensor:
    if low < _SURELY_SIGNED:
        return ((values + 1) * 127.5).clamp(0, 255)
    overshoots_both_ends = low >= -_MOST_OVERSHOOT and high > 1
    if low < -_ROUNDING and not overshoots_both_ends:
        raise ArgumentError(
            "`{}` runs from {:.3g} to {:.3g}, so its range could be -1 to 1 or 0 to 1. "
            "For the first, pass `(x + 1) / 2`. For the second, pass `x.clip(0, 1)`.",
            name,
            low,
            high,
        )
    return (values * 255).clamp(0, 255)


def frame_of_pixels(pixels: np.ndarray, name: str) -> Tensor:
    """One RGB or RGBA frame from a decoder's [height, width] or [height, width, channels]."""
    return frames_of_array(pixels, name, one_frame=True)[0]
