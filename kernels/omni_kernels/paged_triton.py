"""Flash attention that follows a page table. When there are few queries, several blocks share a row's keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.attention_triton import LOG2_E, NO_PEAK, fold_keys, portable_tile
from omni_kernels.paged import MOST_KEY_SPLITS, FixedRows, PagedRows


@triton.jit(do_not_specialize=["row_stride", "splits"])
def paged_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, rows_ptr, row_stride, splits, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """out: [tokens, heads, splits, head_dim]. With several splits, lse has each one's log-sum-exp, to base 2."""
    first, split = tl.program_id(0) // splits * BLOCK_Q, tl.program_id(0) % splits
    kv_head, row = tl.program_id(1), rows_ptr + row_stride * tl.program_id(2)
    start, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    if first >= length * GROUP:
        return
    position, context, block = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    queries = first + tl.arange(0, BLOCK_Q)
    tokens, dims = queries // GROUP, tl.arange(0, BLOCK_D)[None, :]
    heads = ((start + tokens) * KV_HEADS + kv_head) * GROUP + queries % GROUP  # counted over all tokens
    inside = (tokens[:, None] < length) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + heads[:, None] * HEAD_DIM + dims, inside, 0.0)
    visible = tl.minimum(((position + tokens) // block + 1) * block, context)  # how many keys each query sees
    count = tl.max(visible, 0)
    keys_per_split = tl.cdiv(count, splits * BLOCK_K) * BLOCK_K
    end = tl.minimum((split + 1) * keys_per_split, count)

    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    peak = tl.full([BLOCK_Q], NO_PEAK, tl.float32)
    for first_key in range(split * keys_per_split, end, BLOCK_K):
        keys = first_key + tl.arange(0, BLOCK_K)
        pages = tl.load(row + 5 + keys // PAGE, keys < count, 0).to(tl.int64)
        slots = (((pages * PAGE + keys % PAGE) * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims
        stored = (keys[:, None] < count) & (dims < HEAD_DIM)
        mixed, total, peak = fold_keys(
            mixed, total, peak, q, k_ptr + slots, v_ptr + slots, stored, keys[None, :] < visible[:, None], scale
        )

    total = tl.where(total == 0, 1.0, total)  # A split without keys gives zeros, and its peak gives it no weight.
    parts = heads * splits + split
    tl.store(out_ptr + parts[:, None] * HEAD_DIM + dims, mixed / total[:, None], inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + parts, peak + tl.log2(total), tokens < length)


@triton.jit(do_not_specialize=["row_stride", "splits"])
def merge_splits_kernel(
    parts_ptr, lse_ptr, out_ptr, rows_ptr, row_stride, splits,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Each block merges one head of one token, weighting each split by its share of the softmax."""
    token, row = tl.program_id(0), rows_ptr + row_stride * tl.program_id(2)
    if token >= tl.load(row + 1):
        return
    head = (tl.load(row).to(tl.int64) + token) * HEADS + tl.program_id(1)
    split, dims = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    parts = head * splits + split
    lse = tl.load(lse_ptr + parts, split < splits, float("-inf"))
    weights = tl.exp2(lse - tl.max(lse, 0))
    inside = (split[:, None] < splits) & (dims[None, :] < HEAD_DIM)
    values = tl.load(parts_ptr + parts[:, None] * HEAD_DIM + dims[None, :], inside, 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out_ptr + head * HEAD_DIM + dims, merged, dims < HEAD_DIM)


def paged_attention(q: Tensor, k_pages: Tensor, v_pages: Tensor, rows: PagedRows | FixedRows) -> Tensor:
    tokens, heads, head_dim = q.shape
    _, page_size, kv_heads, _ = k_pages.shape
    group, splits, table = heads // kv_heads, rows.key_splits, rows.table
    tile = portable_tile(q)
    block_q = 16 if rows.longest == 1 else tile.queries
    block_d = max(16, triton.next_power_of_2(head_dim))

    out = q.new_empty(q.shape) if rows.eager else q.new_zeros(q.shape)
    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
        lse = q.new_empty(tokens, heads, splits, dtype=torch.float32)
    paged_attention_kernel[(triton.cdiv(rows.longest * group, block_q) * splits, kv_heads, len(table))](
        q.contiguous(), k_pages.contiguous(), v_pages.contiguous(), parts, lse, table, table.stride(0), splits,
        LOG2_E / math.sqrt(head_dim),
        GROUP=group, KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAGE=page_size,
        BLOCK_Q=block_q, BLOCK_K=tile.keys, BLOCK_D=block_d,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if splits > 1:
        merge_splits_kernel[(rows.longest, heads, len(table))](
            parts, lse, out, table, table.stride(0), splits,
            HEADS=heads, HEAD_DIM=head_dim, BLOCK_S=MOST_KEY_SPLITS, BLOCK_D=block_d, num_warps=4,
        )  # fmt: skip
    return out
