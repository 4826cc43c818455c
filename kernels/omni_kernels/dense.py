"""The exact attention backends for long rows on a GPU, fastest first.

Each returns the log-sum-exp of its scores too, so that the Triton kernel can go on with the row's prefix. They are
called directly because `sdpa_kernel`, torch's way to choose one, sets a flag for the whole process.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from omni_kernels.attention import DENSE_MIN_TOKENS, attention

# q: [rows, tokens, heads, head_dim]; k and v: [rows, tokens, kv_heads, head_dim]; whether it is causal.
# The result is the output in q's shape, and the float32 log-sum-exp: [rows, heads, tokens].
DenseBackend = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def _flash_3(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    flash_attention = import_module("flash_attn_interface").flash_attn_func
    out, lse, *_ = flash_attention(q, k, v, causal=causal, return_attn_probs=True)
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
def _has_flash_3() -> bool:
    return find_spec("flash_attn_interface") is not None


def dense_backends(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> dict[str, DenseBackend]:
    """The backends that take these tensors, by name and fastest first. torch's switches for its own are honoured."""
    if not q.is_cuda or q.shape[-1] % 8:
        return {}
    generation, _ = torch.cuda.get_device_capability(q.device)
    params = torch.backends.cuda.SDPAParams(*_heads_first(q, k, v), None, 0.0, causal, True)
    backends: dict[str, DenseBackend] = {}
    if generation == 9 and q.dtype != torch.float32 and _has_flash_3():
        backends["FlashAttention-3"] = _flash_3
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
