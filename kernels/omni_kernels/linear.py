"""Matmuls with float weights, which are [outputs, inputs]. On a GPU they stay with cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels.activation import gated_silu
from omni_kernels.dispatch import first_tokens, needs_gradient, op
from omni_kernels.precision import is_faster_in_float32

_WIDENED_ELEMENTS = 2**22  # A weight is upcast in chunks of this size, so the float32 copy stays in the CPU cache.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_ONEDNN_MIN_MULTIPLY_ADDS = 2**23  # From here on oneDNN beats MKL, which does not use an AMD core's AVX-512.


@op(triton=False, native=True, sample=first_tokens(1))
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. x: [..., inputs]."""
    if not is_plain_cpu_matmul(x, weight):
        return F.linear(x, weight, bias)
    if is_faster_in_float32(x):
        return _in_float32(x, weight, bias)
    if _suits_onednn(x, weight, bias):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


@op(triton=False, native=True, sample=first_tokens(1))
def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    """The first half of a gated MLP: silu(gate(x)) * up(x). x: [tokens, inputs]."""
    return gated_silu(linear(x, gate_weight), linear(x, up_weight))


def is_plain_cpu_matmul(x: Tensor, weight: Tensor) -> bool:
    """A weight that torchao quantized is a tensor subclass with its own matmul."""
    return x.is_cpu and x.dtype == weight.dtype and type(weight) in (Tensor, nn.Parameter)


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if not _HAS_ONEDNN or x.dtype != torch.float32 or x.numel() * weight.shape[0] < _ONEDNN_MIN_MULTIPLY_ADDS:
        return False
    return not (needs_gradient(x, weight, bias) or torch.is_autocast_enabled("cpu"))


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = x.float()
    rows = max(1, _WIDENED_ELEMENTS // weight.shape[1])
    parts = [linear.torch_version(wide, part.float()) for part in weight.split(rows)]
    out = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return (out if bias is None else out + bias).to(x.dtype)
