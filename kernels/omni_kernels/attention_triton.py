"""Flash attention over two sources, so a prefix is read where it lies and all rows share one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.attention import AttentionRows
from omni_kernels.attention import attention as op


def tile(dtype: torch.dtype) -> tuple[int, int, int]:
    """Queries, keys and warps. With heads of 128, larger tiles spill registers: `python -m benchmarks.registers`."""
    return (16, 16, 8) if dtype == torch.float32 else (64, 32, 4)


@triton.jit
def fold_keys(mixed, total, peak, q, k_ptrs, v_ptrs, stored, visible, scale):
    """Fold one tile of keys into the running softmax. What is not `stored` is never loaded, so it may be NaN."""
    scores = tl.dot(q, tl.trans(tl.load(k_ptrs, stored, 0.0)), input_precision="ieee") * scale
    scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    v = tl.load(v_ptrs, stored, 0.0)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return mixed, total * decay + tl.sum(weights, 1), new_peak


@triton.jit
def _absorb(
    mixed, total, peak, q, k_ptr, v_ptr, count, last_visible, scale,
    STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Fold `count` keys into the running softmax. Query i sees keys 0..last_visible[i]."""
    dims = tl.arange(0, q.shape[1])[None, :]
    for first in range(0, count, BLOCK_K):
        keys = first + tl.arange(0, BLOCK_K)
        offsets = keys[:, None] * STRIDE + dims
        inside = (keys[:, None] < count) & (dims < HEAD_DIM)
        visible = keys[None, :] <= last_visible[:, None]
        mixed, total, peak = fold_keys(mixed, total, peak, q, k_ptr + offsets, v_ptr + offsets, inside, visible, scale)
    return mixed, total, peak


@triton.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, prefix_k_ptr, prefix_v_ptr, out_ptr, rows_ptr, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # A block of queries mixes tokens and the heads of one group, so K/V is loaded once for all of them.
    first, kv_head, row = tl.program_id(0) * BLOCK_Q, tl.program_id(1), rows_ptr + 4 * tl.program_id(2)
    start, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    if first >= length * GROUP:
        return
    queries = first + tl.arange(0, BLOCK_Q)
    tokens, dims = queries // GROUP, tl.arange(0, BLOCK_D)[None, :]
    offsets = ((((start + tokens) * KV_HEADS + kv_head) * GROUP + queries % GROUP) * HEAD_DIM)[:, None] + dims
    inside = (tokens[:, None] < length) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + offsets, inside, 0.0)

    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    peak = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    everyone = tl.zeros([BLOCK_Q], tl.int32)
    if prefix_k_ptr is not None:
        base, stored = (tl.load(row + 2).to(tl.int64) * KV_HEADS + kv_head) * HEAD_DIM, tl.load(row + 3)
        mixed, total, peak = _absorb(
            mixed, total, peak, q, prefix_k_ptr + base, prefix_v_ptr + base, stored, everyone + stored - 1, scale,
            KV_HEADS * HEAD_DIM, HEAD_DIM, BLOCK_K,
        )  # fmt: skip
    if CAUSAL:
        count, last_visible = tl.minimum(length, (first + BLOCK_Q - 1) // GROUP + 1), tokens
    else:
        count, last_visible = length, everyone + length - 1
    base = (start * KV_HEADS + kv_head) * HEAD_DIM
    mixed, total, peak = _absorb(
        mixed, total, peak, q, k_ptr + base, v_ptr + base, count, last_visible, scale,
        KV_HEADS * HEAD_DIM, HEAD_DIM, BLOCK_K,
    )  # fmt: skip
    tl.store(out_ptr + offsets, mixed / total[:, None], inside)


def attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None, rows: AttentionRows, causal: bool
) -> Tensor:
    if rows.variant == "dense" and q.dtype != torch.float32:
        return op.torch_version(q, k, v, prefix_k, prefix_v, rows, causal)
    return ragged_attention(q, k, v, prefix_k, prefix_v, rows, causal)


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None, rows: AttentionRows, causal: bool
) -> Tensor:
    _, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    block_q, block_k, warps = tile(q.dtype)
    inputs = [None if x is None else x.contiguous() for x in (q, k, v, prefix_k, prefix_v)]
    out = q.new_empty(q.shape)
    attention_kernel[(triton.cdiv(rows.longest * group, block_q), kv_heads, len(rows.spans))](
        *inputs, out, rows.table, math.log2(math.e) / math.sqrt(head_dim),
        GROUP=group, KV_HEADS=kv_heads, HEAD_DIM=head_dim, CAUSAL=causal,
        BLOCK_Q=block_q, BLOCK_K=block_k, BLOCK_D=max(16, triton.next_power_of_2(head_dim)),
        num_warps=warps, num_stages=2,
    )  # fmt: skip
    return out
