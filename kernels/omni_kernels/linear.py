"""Matrix products. On a GPU they stay with cuBLAS."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels.dispatch import needs_gradient
from omni_kernels.precision import IS_INTEL, is_faster_in_float32

_WIDENED_ELEMENTS = 2**22  # A weight is upcast in chunks of this size, so the float32 copy stays in the CPU cache.
_CPU = torch.backends.cpu.get_cpu_capability()
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and _CPU in ("AVX2", "AVX512")
# Measured on AMD cores, where MKL does not use AVX-512 and gives a product with few rows a single thread.
_ONEDNN_MIN_PRODUCTS = 2**21 if _CPU == "AVX512" else 2**23
_FEW_ROWS = 32
_VECTOR_LIKE_ROWS = 4
_SHARED_MIN_ELEMENTS = 2**16  # From this size on, a weight is split among the threads.
_SWAPPED_MIN_ELEMENTS = 2**20  # From this size on, oneDNN is called with swapped operands.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the fastest route that a CPU has for this shape."""
    # A quantized weight is a tensor subclass with its own matmul.
    if not x.is_cpu or x.dtype != weight.dtype or type(weight) not in (Tensor, nn.Parameter):
        return F.linear(x, weight, bias)
    if torch.compiler.is_dynamo_compiling():
        return _traced(x, weight, bias)
    if x.dtype != torch.float32:
        if is_faster_in_float32(x):
            return _in_float32(x, weight, bias)
        return F.linear(x, weight, bias)
    if needs_gradient(x, weight, bias) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    if x.ndim == 2 and x.shape[0] <= _FEW_ROWS and weight.numel() >= _SHARED_MIN_ELEMENTS:
        out = _few_rows(x, weight)
        return out if bias is None else out.add_(bias)
    if _HAS_ONEDNN and x.numel() * weight.shape[0] >= _ONEDNN_MIN_PRODUCTS:
        return _onednn(x, weight, bias)
    return F.linear(x, weight, bias)


def _few_rows(x: Tensor, weight: Tensor) -> Tensor:
    """With few rows, the time goes to reading the weight, so each thread reads a part of it."""
    is_vector_like = len(x) <= _VECTOR_LIKE_ROWS
    if _HAS_ONEDNN and not is_vector_like and weight.numel() >= _SWAPPED_MIN_ELEMENTS:
        # oneDNN repacks its second operand, so pass the small x there.
        return _onednn(weight, x, None).T.contiguous()
    if IS_INTEL:  # There MKL splits the weight itself, and is up to twice as fast as the batched products below.
        return F.linear(x, weight)

    outputs, inputs = weight.shape
    parts = math.gcd(outputs, torch.get_num_threads())
    if is_vector_like:
        out = torch.bmm(weight.reshape(parts, -1, inputs), x.T.expand(parts, -1, -1))  # [parts, outputs / parts, rows]
        return out.view(outputs, -1).T.contiguous()
    out = torch.bmm(x.expand(parts, -1, -1), weight.reshape(parts, -1, inputs).mT)
    return out.transpose(0, 1).reshape(len(x), outputs)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _traced(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under `torch.compile`, one row becomes a multiply and a sum, which can be fused. More rows call `linear`."""
    if x.ndim != 2 or x.shape[0] != 1:
        return torch.ops.omni.linear(x, weight, bias)
    out = (x.float() * weight.float()).sum(1)[None]
    return (out if bias is None else out + bias).to(x.dtype)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = x.float()
    rows = max(1, _WIDENED_ELEMENTS // weight.shape[1])
    parts = [linear(wide, part.float()) for part in weight.split(rows)]
    out = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    return (out if bias is None else out + bias).to(x.dtype)
