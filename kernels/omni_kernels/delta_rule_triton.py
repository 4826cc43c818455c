"""The delta rule. A matrix's columns are independent, so each thread block keeps a strip of them in its registers.

Decoding is one kernel. A prefill is two: the first solves every block of tokens at once, as far as that is possible
without the matrix, and the second carries the matrix through a row's blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.attention_triton import MOST_REGISTERS
from omni_kernels.delta_rule import NORM_EPS, count_key_heads
from omni_kernels.layout import contiguous_tokens
from omni_kernels.state_rows import AnyStateRows

_NORM_EPS = tl.constexpr(NORM_EPS)
_DECODE_STRIP = 32
_PREFILL_STRIP = 16  # Wider strips, or longer blocks of tokens, would spill registers.


@triton.jit
def _unit_rows(ptr, is_token, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr):
    """Queries or keys of the length 1, as [tokens, BLOCK_K]. `ptr` is [tokens, 1]."""
    dims = tl.arange(0, BLOCK_K)[None, :]
    x = tl.load(ptr + dims, is_token & (dims < KEY_DIM), 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + _NORM_EPS)[:, None]


@triton.jit
def _log_decay(a, a_log_ptr, dt_bias_ptr):
    x = a.to(tl.float32) + tl.load(dt_bias_ptr)
    small = tl.exp(-tl.abs(x))
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))  # 1 + small would round.
    return -tl.exp(tl.load(a_log_ptr)) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def _strip_of_state(states_ptr, row, slot_stride, head, columns, KEY_DIM, VALUE_DIM, BLOCK_K: tl.constexpr):
    """The strip's addresses, which of them exist, and the values from which the row starts."""
    dims = tl.arange(0, BLOCK_K)[:, None]
    strip_ptr = states_ptr + tl.load(row + 2).to(tl.int64) * slot_stride + (head * KEY_DIM + dims) * VALUE_DIM + columns
    inside = (dims < KEY_DIM) & (columns < VALUE_DIM)
    stored_dims = KEY_DIM * (1 - tl.load(row + 3))  # A new row reads nothing.
    return strip_ptr, inside, tl.load(strip_ptr, inside & (dims < stored_dims), 0.0)


@triton.jit
def delta_step_kernel(
    qkv_ptr, a_ptr, b_ptr, a_log_ptr, dt_bias_ptr, states_ptr, out_ptr, rows_ptr, slot_stride, scale,
    A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
    STRIP: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(1), rows_ptr + 4 * tl.program_id(2)
    token = tl.load(row).to(tl.int64)
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]
    out_ptr += (token * HEADS + head) * VALUE_DIM + columns
    if tl.load(row + 1) == 0:
        tl.store(out_ptr, tl.zeros([1, STRIP], tl.float32), columns < VALUE_DIM)
        return
    qkv_ptr += token * QKV_STRIDE
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * KEY_DIM
    q = tl.trans(_unit_rows(q_ptr, True, KEY_DIM, BLOCK_K)) * scale
    k = tl.trans(_unit_rows(q_ptr + KEY_HEADS * KEY_DIM, True, KEY_DIM, BLOCK_K))
    v = tl.load(qkv_ptr + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns, columns < VALUE_DIM, 0.0)
    g = _log_decay(tl.load(a_ptr + token * A_STRIDE + head), a_log_ptr + head, dt_bias_ptr + head)
    beta = tl.sigmoid(tl.load(b_ptr + token * B_STRIDE + head).to(tl.float32))

    strip_ptr, inside, matrix = _strip_of_state(
        states_ptr, row, slot_stride, head, columns, KEY_DIM, VALUE_DIM, BLOCK_K
    )
    matrix *= tl.exp(g)
    matrix += k * (beta * (v.to(tl.float32) - tl.sum(k * matrix, 0)[None, :]))
    tl.store(out_ptr, tl.sum(q * matrix, 0)[None, :], columns < VALUE_DIM)
    tl.store(strip_ptr, matrix, inside)


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@triton.jit
def _invert(lower, BLOCK: tl.constexpr):
    """The inverse of the identity plus the strictly lower part. Each round joins pairs of inverted diagonal blocks."""
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inverse = tl.where(i == j, 1.0, 0.0)
    for level in range(_log2(BLOCK)):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="tf32x3"), inverse, input_precision="tf32x3")
    return inverse


@triton.jit
def delta_solve_kernel(
    qkv_ptr, a_ptr, b_ptr, a_log_ptr, dt_bias_ptr, log_kept_ptr, solver_ptr, scores_ptr, rows_ptr, scale,
    A_STRIDE: tl.constexpr, B_STRIDE: tl.constexpr, QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For a block of tokens: its running decay, the map from errors to corrections, and that on to the outputs."""
    first, head, row = tl.program_id(0) * BLOCK, tl.program_id(1), rows_ptr + 4 * tl.program_id(2)
    length = tl.load(row + 1)
    if first >= length:
        return
    within = tl.arange(0, BLOCK)
    tokens, is_token = tl.load(row).to(tl.int64) + first + within, first + within < length
    g = _log_decay(tl.load(a_ptr + tokens * A_STRIDE + head, is_token, 0.0), a_log_ptr + head, dt_bias_ptr + head)
    beta = tl.sigmoid(tl.load(b_ptr + tokens * B_STRIDE + head, is_token, 0.0).to(tl.float32))
    is_causal = within[:, None] >= within[None, :]
    log_kept = tl.sum(tl.where(is_causal, g[None, :], 0.0), 1)
    decays = tl.exp(tl.where(is_causal, log_kept[:, None] - log_kept[None, :], float("-inf")))
    tl.store(log_kept_ptr + tokens * HEADS + head, log_kept, is_token)

    q_ptr = qkv_ptr + tokens[:, None] * QKV_STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM
    q = _unit_rows(q_ptr, is_token[:, None], KEY_DIM, BLOCK_K) * scale
    k = _unit_rows(q_ptr + KEY_HEADS * KEY_DIM, is_token[:, None], KEY_DIM, BLOCK_K)
    squares = (tokens[:, None] * HEADS + head) * BLOCK + within[None, :]
    tl.store(scores_ptr + squares, tl.dot(q, tl.trans(k), input_precision=PRECISION) * decays, is_token[:, None])
    overlaps = beta[:, None] * tl.dot(k, tl.trans(k), input_precision=PRECISION) * decays
    tl.store(solver_ptr + squares, _invert(overlaps, BLOCK) * beta[None, :], is_token[:, None])


@triton.jit
def delta_blocks_kernel(
    qkv_ptr, log_kept_ptr, solver_ptr, scores_ptr, states_ptr, out_ptr, rows_ptr, slot_stride, scale,
    QKV_STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, STRIP: tl.constexpr, BLOCK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(1), rows_ptr + 4 * tl.program_id(2)
    start, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    columns = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]
    strip_ptr, inside, matrix = _strip_of_state(
        states_ptr, row, slot_stride, head, columns, KEY_DIM, VALUE_DIM, BLOCK_K
    )
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * KEY_DIM
    v_ptr = qkv_ptr + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns

    for first in range(0, length, BLOCK):
        within = first + tl.arange(0, BLOCK)[:, None]
        tokens, is_token = start + within, within < length
        is_value = is_token & (columns < VALUE_DIM)
        heads = tokens * HEADS + head  # counted over all tokens
        squares = heads * BLOCK + tl.arange(0, BLOCK)[None, :]
        last = start + tl.minimum(first + BLOCK, length) - 1
        log_kept = tl.load(log_kept_ptr + heads, is_token, 0.0)
        log_kept_at_end = tl.load(log_kept_ptr + last * HEADS + head)
        kept = tl.exp(log_kept)

        q = _unit_rows(q_ptr + tokens * QKV_STRIDE, is_token, KEY_DIM, BLOCK_K)
        out = kept * scale * tl.dot(q, matrix, input_precision=PRECISION)
        k = _unit_rows(q_ptr + KEY_HEADS * KEY_DIM + tokens * QKV_STRIDE, is_token, KEY_DIM, BLOCK_K)
        v = tl.load(v_ptr + tokens * QKV_STRIDE, is_value, 0.0).to(tl.float32)
        errors = v - kept * tl.dot(k, matrix, input_precision=PRECISION)
        corrections = tl.dot(tl.load(solver_ptr + squares, is_token, 0.0), errors, input_precision=PRECISION)

        out = tl.dot(tl.load(scores_ptr + squares, is_token, 0.0), corrections, out, input_precision=PRECISION)
        tl.store(out_ptr + heads * VALUE_DIM + columns, out, is_value)

        corrections *= tl.exp(log_kept_at_end - log_kept)
        matrix = tl.dot(tl.trans(k), corrections, matrix * tl.exp(log_kept_at_end), input_precision=PRECISION)
    tl.store(strip_ptr, matrix, inside)


def delta_rule(
    qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, rows: AnyStateRows
) -> Tensor:
    qkv, a, b = map(contiguous_tokens, (qkv, a, b))
    _, heads, key_dim, value_dim = states.shape
    tokens, table, scale = len(qkv), rows.table, key_dim**-0.5
    out = qkv.new_empty(tokens, heads, value_dim)
    gate_strides = {"A_STRIDE": a.stride(0), "B_STRIDE": b.stride(0)}
    shape = {
        "QKV_STRIDE": qkv.stride(0),
        "HEADS": heads,
        "KEY_HEADS": count_key_heads(qkv.shape[1], heads, key_dim, value_dim),
        "KEY_DIM": key_dim,
        "BLOCK_K": max(16, triton.next_power_of_2(key_dim)),
    }
    if rows.longest == 1:
        delta_step_kernel[(triton.cdiv(value_dim, _DECODE_STRIP), heads, len(table))](
            qkv, a, b, a_log, dt_bias, states, out, table, states.stride(0), scale,
            **gate_strides, **shape, VALUE_DIM=value_dim, STRIP=_DECODE_STRIP, num_warps=4,
        )  # fmt: skip
        return out

    # TF32 keeps as many bits as half-precision inputs have. The sums, and so the state, stay in float32.
    block, precision = (16, "ieee") if qkv.dtype == torch.float32 else (32, "tf32")
    log_kept = qkv.new_empty(tokens, heads, dtype=torch.float32)
    solver, scores = qkv.new_empty(2, tokens, heads, block, dtype=torch.float32)
    delta_solve_kernel[(triton.cdiv(rows.longest, block), heads, len(table))](
        qkv, a, b, a_log, dt_bias, log_kept, solver, scores, table, scale,
        **gate_strides, **shape, BLOCK=block, PRECISION=precision, num_warps=8, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    delta_blocks_kernel[(triton.cdiv(value_dim, _PREFILL_STRIP), heads, len(table))](
        qkv, log_kept, solver, scores, states, out, table, states.stride(0), scale,
        **shape, VALUE_DIM=value_dim, STRIP=_PREFILL_STRIP, BLOCK=block, PRECISION=precision,
        num_warps=8, num_stages=1, maxnreg=MOST_REGISTERS,
    )  # fmt: skip
    return out
