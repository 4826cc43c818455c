"""RMSNorm over the last dimension, computed in float32."""

import torch
from torch import Tensor

from omni_kernels.dispatch import Op

_SMALL = 2**14  # elements, up to which one call beats fewer passes over memory


def normalized(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The float32 result. `vector_norm` reads x once, where `rms_norm` also writes its squares."""
    if torch.compiler.is_dynamo_compiling() or x.numel() <= _SMALL:
        return torch.rms_norm(x.float(), weight.shape, weight.float(), eps)
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return (x * norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()).mul_(weight)


@Op
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x: [tokens, width]."""
    return normalized(x, weight, eps).to(x.dtype)


@Op
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, both in the residual's dtype."""
    total = (x + residual).to(residual.dtype)
    return normalized(total, weight, eps).to(total.dtype), total
