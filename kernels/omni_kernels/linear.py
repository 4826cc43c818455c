"""Matrix products. On a GPU they stay with cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_kernels.precision import is_emulated

_WIDENED_ELEMENTS = 2**21  # of a weight at a time, so that the float32 copy stays in the cache
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_PRODUCTS = 2**21  # below this, oneDNN's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but large float32 products go to oneDNN if there is AVX-512, which MKL does not use on AMD cores."""
    if x.dtype == weight.dtype and type(weight) in (Tensor, nn.Parameter) and is_emulated(x.dtype, x.device):
        return _in_float32(x, weight, bias)
    if (
        _HAS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and type(weight) in (Tensor, nn.Parameter)  # a quantized weight brings its own product
        and x.numel() * len(weight) >= _ONEDNN_MIN_PRODUCTS
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    ):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide, rows = x.float(), max(1, _WIDENED_ELEMENTS // weight.shape[1])
    out = torch.cat([linear(wide, part.float()) for part in weight.split(rows)], -1)
    return (out if bias is None else out + bias).to(x.dtype)


def fp8_linear(x: Tensor, weight: Tensor, input_scale: Tensor, weight_scale: Tensor) -> Tensor:
    """A native FP8 product. x: [tokens, width]; a real value is the stored one times its float32 scale."""
    largest = torch.finfo(weight.dtype).max
    quantized = (x.float() / input_scale).clamp_(-largest, largest).to(weight.dtype)
    return torch._scaled_mm(quantized, weight.T, input_scale, weight_scale, out_dtype=x.dtype)
