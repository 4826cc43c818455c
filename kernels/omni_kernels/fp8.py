"""FP8 activations. An op that feeds an FP8 product takes that product's input scale, and writes FP8 itself."""

import torch
from torch import Tensor

from omni_kernels.dispatch import Op

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max


@Op
def to_fp8(x: Tensor, fp8_scale: Tensor) -> Tensor:
    """x: [tokens, width], divided by the float32 scale. Values past FP8's range saturate."""
    return (x.float() / fp8_scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


def quantized_if_asked(x: Tensor, fp8_scale: Tensor | None) -> Tensor:
    return x if fp8_scale is None else to_fp8.torch_version(x, fp8_scale)


def new_output(like: Tensor, fp8_scale: Tensor | None) -> Tensor:
    """A contiguous tensor for an op's result."""
    return like.new_empty(like.shape, dtype=like.dtype if fp8_scale is None else FP8)
