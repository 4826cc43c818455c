"""Flash attention over two sources, so a prefix is read where it lies and all rows share one launch.

Long rows attend to their own keys through a dense backend, and the kernel goes on from that result with the prefix.
So K/V is never joined, and the backend's shapes, for which cuDNN makes a plan each, do not depend on the prompt.
"""

import math
from itertools import groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.attention import AttentionRows
from omni_kernels.dense import DenseBackend, dense_backends
from omni_kernels.layout import contiguous_tokens
from omni_kernels.quantization import new_output
from omni_kernels.quantization_triton import store_output

LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)
# The running maximum starts finite, so that a query that sees none of a tile's keys gets zeros and not NaN.
NO_PEAK = tl.constexpr(-1e30)
MOST_REGISTERS = 255  # With no limit given, the assembler may spill a few to fit one more block on a multiprocessor.


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


FLOAT32_TILE = AttentionTile(16, 16, 8, 2)
SMALL_TILE = AttentionTile(64, 32, 4, 2)
WIDE_HEAD_TILE = AttentionTile(32, 32, 8, 2)  # for heads of more than 128 values
# These are for Hopper. They would spill registers on sm_80, and need more shared memory than sm_89 has.
SHORT_ROW_TILE = AttentionTile(64, 64, 4, 3)
LONG_ROW_TILE = AttentionTile(128, 64, 8, 3)
HOPPER_TILES = (SHORT_ROW_TILE, LONG_ROW_TILE)
_LONG_ROW_TOKENS = 256  # Shorter rows would leave most multiprocessors without a tile of queries.


def portable_tile(q: Tensor) -> AttentionTile:
    if q.dtype == torch.float32:
        return FLOAT32_TILE
    return WIDE_HEAD_TILE if q.shape[-1] > 128 else SMALL_TILE


def suitable_tiles(q: Tensor) -> tuple[AttentionTile, ...]:
    """Those that this GPU can run. `make gpu` times them."""
    is_hopper = q.is_cuda and torch.cuda.get_device_capability(q.device)[0] == 9
    if is_hopper and q.dtype != torch.float32 and q.shape[-1] <= 128:
        return SMALL_TILE, *HOPPER_TILES
    return (portable_tile(q),)


def default_tile(q: Tensor, longest: int) -> AttentionTile:
    wanted = LONG_ROW_TILE if longest >= _LONG_ROW_TOKENS else SHORT_ROW_TILE
    return wanted if wanted in suitable_tiles(q) else portable_tile(q)


@triton.jit
def fold_keys(mixed, total, peak, q, k_ptrs, v_ptrs, stored, visible, scale):
    """Fold one tile of keys into the running softmax. What is not `stored` is never loaded, so it may be NaN.

    `visible` is None if every query sees the whole tile.
    """
    scores = tl.dot(q, tl.trans(tl.load(k_ptrs, stored, 0.0)), input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    v = tl.load(v_ptrs, stored, 0.0)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return mixed, total * decay + tl.sum(weights, 1), new_peak


@triton.jit
def _absorb(
    mixed, total, peak, q, k_ptr, v_ptr, count, seen_by_all, last_visible, scale,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Fold `count` keys into the running softmax. Query i sees keys 0..last_visible[i].

    Whole tiles among the first `seen_by_all` keys need no mask.
    """
    dims = tl.arange(0, q.shape[1])[None, :]
    keys = tl.arange(0, BLOCK_K)
    k_offsets = keys[:, None] * K_STRIDE + dims
    v_offsets = keys[:, None] * V_STRIDE + dims
    unmasked = seen_by_all // BLOCK_K * BLOCK_K
    for _ in range(0, unmasked, BLOCK_K):
        stored = dims < HEAD_DIM
        mixed, total, peak = fold_keys(mixed, total, peak, q, k_ptr + k_offsets, v_ptr + v_offsets, stored, None, scale)
        k_ptr += BLOCK_K * K_STRIDE
        v_ptr += BLOCK_K * V_STRIDE
    for first in tl.range(unmasked, count, BLOCK_K, num_stages=1):
        inside = (first + keys[:, None] < count) & (dims < HEAD_DIM)
        visible = first + keys[None, :] <= last_visible[:, None]
        k_ptrs, v_ptrs = k_ptr + k_offsets, v_ptr + v_offsets
        mixed, total, peak = fold_keys(mixed, total, peak, q, k_ptrs, v_ptrs, inside, visible, scale)
        k_ptr += BLOCK_K * K_STRIDE
        v_ptr += BLOCK_K * V_STRIDE
    return mixed, total, peak


@triton.jit
def attention_kernel(
    q_ptr, k_ptr, v_ptr, prefix_k_ptr, prefix_v_ptr, own_ptr, own_lse_ptr, out_ptr, fp8_scale_ptr, rows_ptr, scale,
    own_row_stride, own_token_stride, own_head_stride,
    K_STRIDE: tl.constexpr, V_STRIDE: tl.constexpr, PREFIX_K_STRIDE: tl.constexpr, PREFIX_V_STRIDE: tl.constexpr,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # A block of queries mixes tokens and the heads of one group, so K/V is loaded once for all of them.
    first, kv_head, row = tl.program_id(0) * BLOCK_Q, tl.program_id(1), tl.program_id(2).to(tl.int64)
    entry = rows_ptr + 4 * row
    start, length = tl.load(entry).to(tl.int64), tl.load(entry + 1)
    if first >= length * GROUP:
        return
    queries = first + tl.arange(0, BLOCK_Q)
    tokens, heads = queries // GROUP, kv_head * GROUP + queries % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (((start + tokens) * KV_HEADS * GROUP + heads) * HEAD_DIM)[:, None] + dims
    inside = (tokens[:, None] < length) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + offsets, inside, 0.0)
    everyone = tl.zeros([BLOCK_Q], tl.int32)

    if own_ptr is not None:
        # A normalized result is a running softmax whose peak is the log-sum-exp and whose weights sum to one.
        own = row * own_row_stride + tokens.to(tl.int64) * own_token_stride + heads.to(tl.int64) * own_head_stride
        mixed = tl.load(own_ptr + own[:, None] + dims, inside, 0.0).to(tl.float32)
        total = tl.full([BLOCK_Q], 1.0, tl.float32)
        lse_ptrs = own_lse_ptr + (row * KV_HEADS * GROUP + heads) * length + tokens
        peak = tl.load(lse_ptrs, tokens < length, 0.0) * _LOG2_E
    else:
        mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
        total = tl.zeros([BLOCK_Q], tl.float32)
        peak = tl.full([BLOCK_Q], NO_PEAK, tl.float32)
        if CAUSAL:
            count = tl.minimum(length, (first + BLOCK_Q - 1) // GROUP + 1)
            seen_by_all, last_visible = first // GROUP + 1, tokens
        else:
            count = length
            seen_by_all, last_visible = length, everyone + length - 1
        k_ptr += start * K_STRIDE + kv_head * HEAD_DIM
        v_ptr += start * V_STRIDE + kv_head * HEAD_DIM
        mixed, total, peak = _absorb(
            mixed, total, peak, q, k_ptr, v_ptr, count, seen_by_all, last_visible, scale,
            K_STRIDE, V_STRIDE, HEAD_DIM, BLOCK_K,
        )  # fmt: skip

    if prefix_k_ptr is not None:
        prefix_start, stored = tl.load(entry + 2).to(tl.int64), tl.load(entry + 3)
        prefix_k_ptr += prefix_start * PREFIX_K_STRIDE + kv_head * HEAD_DIM
        prefix_v_ptr += prefix_start * PREFIX_V_STRIDE + kv_head * HEAD_DIM
        mixed, total, peak = _absorb(
            mixed, total, peak, q, prefix_k_ptr, prefix_v_ptr, stored, stored, everyone + stored - 1, scale,
            PREFIX_K_STRIDE, PREFIX_V_STRIDE, HEAD_DIM, BLOCK_K,
        )  # fmt: skip
    store_output(out_ptr + offsets, mixed / total[:, None], inside, fp8_scale_ptr)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    rows: AttentionRows,
    causal: bool,
    fp8_scale: Tensor | None = None,
) -> Tensor:
    k, v = contiguous_tokens(k), contiguous_tokens(v)
    backend = None
    if rows.variant == "dense":
        backend = next(iter(dense_backends(q[None], k[None], v[None], causal).values()), None)
    tile = default_tile(q, rows.longest)
    return attend(q, k, v, prefix_k, prefix_v, rows, causal, fp8_scale, backend=backend, tile=tile)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    rows: AttentionRows,
    causal: bool,
    fp8_scale: Tensor | None = None,
    *,
    backend: DenseBackend | None,
    tile: AttentionTile,
) -> Tensor:
    """`attention` by a given route. Without a backend, the kernel takes the rows' own keys too."""
    q, k, v = q.contiguous(), contiguous_tokens(k), contiguous_tokens(v)
    prefix_strides = (0, 0)
    if prefix_k is not None and prefix_v is not None:
        prefix_k, prefix_v = contiguous_tokens(prefix_k), contiguous_tokens(prefix_v)
        prefix_strides = (prefix_k.stride(0), prefix_v.stride(0))
    _, kv_heads, head_dim = k.shape
    group = q.shape[1] // kv_heads
    out = new_output(q, fp8_scale)

    def launch(table: Tensor, longest: int, own: Tensor | None = None, own_lse: Tensor | None = None) -> None:
        own_strides = (0, 0, 0) if own is None else own.stride()[:3]
        attention_kernel[(triton.cdiv(longest * group, tile.queries), kv_heads, len(table))](
            q, k, v, prefix_k, prefix_v, own, own_lse, out, fp8_scale, table, LOG2_E / math.sqrt(head_dim),
            *own_strides,
            K_STRIDE=k.stride(0), V_STRIDE=v.stride(0),
            PREFIX_K_STRIDE=prefix_strides[0], PREFIX_V_STRIDE=prefix_strides[1],
            GROUP=group, KV_HEADS=kv_heads, HEAD_DIM=head_dim, CAUSAL=causal,
            BLOCK_Q=tile.queries, BLOCK_K=tile.keys, BLOCK_D=max(16, triton.next_power_of_2(head_dim)),
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=MOST_REGISTERS,
        )  # fmt: skip

    if backend is None:
        launch(rows.table, rows.longest)
        return out
    first_row = 0
    for length, spans in groupby(rows.spans, lambda span: span[1]):  # Neighbours of one length make one batch.
        count = len(list(spans))
        start = rows.spans[first_row][0]
        batch = [x[start : start + count * length].unflatten(0, (count, length)) for x in (q, k, v)]
        own, own_lse = backend(batch[0], batch[1], batch[2], causal)
        launch(rows.table[first_row : first_row + count], length, own, own_lse.contiguous())
        first_row += count
    return out
