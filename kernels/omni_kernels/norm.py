"""RMSNorm over the last dimension, computed in float32."""

import torch
from torch import Tensor

from omni_kernels.dispatch import Op, needs_gradient
from omni_kernels.fp8 import quantized_if_asked

_SMALL = 2**14  # elements, up to which one call beats fewer passes over memory


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The float32 result. `vector_norm` reads x once, where `rms_norm` also writes its squares."""
    if torch.compiler.is_dynamo_compiling() or x.numel() <= _SMALL or needs_gradient(x, weight):
        return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


@Op
def rms_norm(x: Tensor, weight: Tensor, eps: float, fp8_scale: Tensor | None = None) -> Tensor:
    """x: [tokens, width]. With `fp8_scale` the result is FP8."""
    return quantized_if_asked(normalized(x, weight, eps).to(x.dtype), fp8_scale)


@Op
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, both in the residual's dtype. With `fp8_scale` the norm is FP8."""
    total = (x + residual).to(residual.dtype)
    return quantized_if_asked(normalized(total, weight, eps).to(total.dtype), fp8_scale), total
