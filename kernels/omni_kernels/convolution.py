"""The VAE's convolution on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import op

_CHANNELS_PER_PART = 256  # torch lays the weight out again, and a large one whole would cost as much as using it.


@op(triton=False, native=True)
def convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    """x: [batch, frames, height, width, inputs]; weight: [outputs, inputs, time, side, side].

    It is padded in space but not in time. With fewer frames than the kernel has taps, its last taps are used.
    """
    parts = zip(weight[:, :, -x.shape[1] :].split(_CHANNELS_PER_PART), bias.split(_CHANNELS_PER_PART), strict=True)
    return torch.cat([_convolve(x, *part, padding) for part in parts], -1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    if weight.shape[2] == 1:
        weight = weight[:, :, 0].contiguous(memory_format=torch.channels_last)
        out = F.conv2d(x.flatten(0, 1).movedim(-1, 1), weight, bias, padding=padding)
        return out.movedim(1, -1).unflatten(0, x.shape[:2])
    weight = weight.contiguous(memory_format=torch.channels_last_3d)
    return F.conv3d(x.movedim(-1, 1), weight, bias, padding=(0, padding, padding)).movedim(1, -1)
