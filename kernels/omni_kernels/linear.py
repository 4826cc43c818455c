"""Matrix products. On a GPU they stay with cuBLAS."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")
_ONEDNN_MIN_PRODUCTS = 2**21  # below this, oneDNN's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but large float32 products on x86 go to oneDNN: torch's default, MKL, is slower on AMD cores."""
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
