"""RMSNorm over the last dimension, computed in float32.

A zero-centered norm multiplies by 1 + weight. That sum is taken in float32 too, since half precision would lose bits.
"""

from typing import Any

import torch
from torch import Tensor

from omni_kernels.dispatch import first_tokens, needs_gradient, op
from omni_kernels.quantization import Quantization, quantized_if_asked

_SMALL = 2**14  # elements, up to which one call beats fewer passes over memory


def normalized(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """The float32 result. `vector_norm` reads x once, where `rms_norm` also writes its squares."""
    if zero_centered:
        weight = 1 + weight.float()
    if torch.compiler.is_dynamo_compiling() or x.numel() <= _SMALL or needs_gradient(x, weight):
        return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


@op(native=True, sample=first_tokens(1))
def rms_norm(
    x: Tensor, weight: Tensor, eps: float, quantization: Quantization = None, zero_centered: bool = False
) -> Any:
    """x: [tokens, width]. `quantization` makes the result an 8-bit matmul's input."""
    return quantized_if_asked(normalized(x, weight, eps, zero_centered).to(x.dtype), quantization)


@op(native=True, sample=first_tokens(2))
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    quantization: Quantization = None,
    zero_centered: bool = False,
) -> tuple[Any, Tensor]:
    """The norm of `x + residual`, and that sum, both in the residual's dtype. `quantization` is for the norm."""
    total = (x + residual).to(residual.dtype)
    return quantized_if_asked(normalized(total, weight, eps, zero_centered).to(total.dtype), quantization), total
