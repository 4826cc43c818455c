"""Flash attention that follows a page table."""

import math

import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.attention_triton import fold_keys, tile
from omni_kernels.paged import FixedRows, PagedRows


@triton.jit
def paged_attention_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, rows_ptr, row_stride, scale,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    first, kv_head, row = tl.program_id(0) * BLOCK_Q, tl.program_id(1), rows_ptr + row_stride * tl.program_id(2)
    start, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    if first >= length * GROUP:
        return
    position, context, block = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    queries = first + tl.arange(0, BLOCK_Q)
    tokens, dims = queries // GROUP, tl.arange(0, BLOCK_D)[None, :]
    offsets = ((((start + tokens) * KV_HEADS + kv_head) * GROUP + queries % GROUP) * HEAD_DIM)[:, None] + dims
    inside = (tokens[:, None] < length) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + offsets, inside, 0.0)
    visible = tl.minimum(((position + tokens) // block + 1) * block, context)  # how many keys each query sees
    count = tl.max(visible, 0)

    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    peak = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    for first_key in range(0, count, BLOCK_K):
        keys = first_key + tl.arange(0, BLOCK_K)
        pages = tl.load(row + 5 + keys // PAGE, keys < count, 0).to(tl.int64)
        slots = (((pages * PAGE + keys % PAGE) * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims
        stored = (keys[:, None] < count) & (dims < HEAD_DIM)
        mixed, total, peak = fold_keys(
            mixed, total, peak, q, k_ptr + slots, v_ptr + slots, stored, keys[None, :] < visible[:, None], scale
        )
    tl.store(out_ptr + offsets, mixed / total[:, None], inside)


def paged_attention(q: Tensor, k_pages: Tensor, v_pages: Tensor, rows: PagedRows | FixedRows) -> Tensor:
    _, page_size, kv_heads, head_dim = k_pages.shape
    group = q.shape[1] // kv_heads
    block_q, block_k, warps = tile(q.dtype)
    block_q = 16 if rows.longest == 1 else block_q
    out = q.new_empty(q.shape) if rows.eager else q.new_zeros(q.shape)
    paged_attention_kernel[(triton.cdiv(rows.longest * group, block_q), kv_heads, len(rows.table))](
        q.contiguous(), k_pages.contiguous(), v_pages.contiguous(), out, rows.table, rows.table.stride(0),
        math.log2(math.e) / math.sqrt(head_dim),
        GROUP=group, KV_HEADS=kv_heads, HEAD_DIM=head_dim, PAGE=page_size,
        BLOCK_Q=block_q, BLOCK_K=block_k, BLOCK_D=max(16, triton.next_power_of_2(head_dim)),
        num_warps=warps, num_stages=2,
    )  # fmt: skip
    return out
