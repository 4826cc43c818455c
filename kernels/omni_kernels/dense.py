"""The exact attention backends for long rows on a GPU, fastest first.

Each returns the log-sum-exp of its scores too, so that the Triton kernel can go on with the row's prefix. They are
called directly because `sdpa_kernel`, torch's way to choose one, sets a flag for the whole process.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec

import torch
from torch import Tensor

from omni_kernels.attention import DENSE_MIN_TOKENS, attention

# q: [rows, tokens, heads, head_dim]; k and v: [rows, tokens, kv_heads, head_dim]; whether it is causal.
# The result is the output in q's shape, and the float32 log-sum-exp: [rows, heads, tokens].
DenseBackend = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def _flash_3(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    flash_attention = import_module(_flash_3_modules()[0]).flash_attn_func
    out, lse, *_ = flash_attention(q, k, v, causal=causal, return_attn_probs=True)
    return out, lse


def _flash_4(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    flash_attention = import_module("flash_attn.cute").flash_attn_func
    out, lse, *_ = flash_attention(q, k, v, causal=causal, return_lse=True)
    return out, lse


def _cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse, *_ = cudnn_attention(*_heads_first(q, k, v), None, True, is_causal=causal)
    return out.transpose(1, 2), lse.flatten(2)


def _flash_2(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(*_heads_first(q, k, v), is_causal=causal)
    return out.transpose(1, 2), lse


def _heads_first(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


@cache
def _flash_3_modules() -> list[str]:
    """Those that are installed, of a build from source and of the `fa3-fwd` wheel. They have the same interface."""
    return [name for name in ("flash_attn_interface", "fa3_fwd_interface") if find_spec(name)]


@cache
def _has_flash_4() -> bool:
    """The module's name would not tell, since FlashAttention-2 installs an early `flash_attn.cute` too."""
    return any(distributions(name="flash-attn-4"))


def dense_backends(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, DenseBackend]:
    """The backends that take these tensors, by name and fastest first. torch's switches for its own are honoured."""
    if not q.is_cuda or q.shape[-1] % 8:
        return {}
    generation, _ = torch.cuda.get_device_capability(q.device)
    params = torch.backends.cuda.SDPAParams(*_heads_first(q, k, v), None, 0.0, causal, True)
    backends: dict[str, DenseBackend] = {}
    suits_flash = q.dtype != torch.float32 and q.shape[-1] <= 128
    if suits_flash and generation == 9 and _flash_3_modules():
        backends["FlashAttention-3"] = _flash_3
    if suits_flash and generation in (9, 10, 11) and _has_flash_4():
        backends["FlashAttention-4"] = _flash_4
    # From Hopper on, cuDNN uses instructions that FlashAttention-2 does not. Before that it only adds planning time.
    if generation >= 9 and torch.backends.cuda.can_use_cudnn_attention(params):
        backends["cuDNN"] = _cudnn
    if torch.backends.cuda.can_use_flash_attention(params):
        backends["FlashAttention-2"] = _flash_2
    return backends


def long_row_backend(device: torch.device) -> str:
    """The name of what attends within long rows of Cosmos3's shape on this device."""
    if attention.backend(device) == "torch":
        return "torch's scaled_dot_product_attention"
    q = torch.empty(1, DENSE_MIN_TOKENS, 32, 128, dtype=torch.bfloat16, device=device)
    return next(iter(dense_backends(q, q[:, :, :8], q[:, :, :8], False)), "Triton")
