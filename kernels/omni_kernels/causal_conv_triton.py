import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.layout import contiguous_tokens
from omni_kernels.state_rows import AnyStateRows

_BLOCK_TOKENS = 16
_BLOCK_CHANNELS = 256


@triton.jit
def _inputs(x_ptr, state_ptr, at, inside, is_new, CHANNELS: tl.constexpr, X_STRIDE: tl.constexpr, KEPT: tl.constexpr):
    """A row's inputs, counted from the oldest of the KEPT ones in its state."""
    stored = tl.load(state_ptr + at * CHANNELS, inside & (at < KEPT * (1 - is_new)), 0.0)
    own = tl.load(x_ptr + (at - KEPT) * X_STRIDE, inside & (at >= KEPT), 0.0)
    return stored.to(tl.float32) + own.to(tl.float32)


@triton.jit
def causal_conv_kernel(
    x_ptr, weight_ptr, states_ptr, out_ptr, rows_ptr, slot_stride,
    CHANNELS: tl.constexpr, X_STRIDE: tl.constexpr, KEPT: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Only a row's first block of tokens reads its state, so that block also writes the new one."""
    first, row = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS, rows_ptr + 4 * tl.program_id(2)
    start, length = tl.load(row).to(tl.int64), tl.load(row + 1)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    is_channel = channels < CHANNELS
    out_ptr += start * CHANNELS + channels
    if length == 0:
        tl.store(out_ptr, tl.zeros([1, BLOCK_CHANNELS], tl.float32), is_channel)
    if first >= length:
        return
    x_ptr += start * X_STRIDE + channels
    states_ptr += tl.load(row + 2).to(tl.int64) * slot_stride + channels
    is_new = tl.load(row + 3)

    tokens = first + tl.arange(0, BLOCK_TOKENS)[:, None]
    inside = (tokens < length) & is_channel
    total = tl.zeros([BLOCK_TOKENS, BLOCK_CHANNELS], tl.float32)
    for tap in tl.static_range(KEPT + 1):
        weight = tl.load(weight_ptr + channels * (KEPT + 1) + tap, is_channel, 0.0).to(tl.float32)
        total += weight * _inputs(x_ptr, states_ptr, tokens + tap, inside, is_new, CHANNELS, X_STRIDE, KEPT)
    tl.store(out_ptr + tokens * CHANNELS, total * tl.sigmoid(total), inside)

    if first == 0:
        places = tl.arange(0, triton.next_power_of_2(KEPT))[:, None].to(tl.int64)
        in_state = (places < KEPT) & is_channel
        last_inputs = _inputs(x_ptr, states_ptr, length + places, in_state, is_new, CHANNELS, X_STRIDE, KEPT)
        tl.debug_barrier()  # No thread may write the state before all have read it.
        tl.store(states_ptr + places * CHANNELS, last_inputs, in_state)


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, rows: AnyStateRows) -> Tensor:
    x, out = contiguous_tokens(x), x.new_empty(x.shape)
    _, kept, channels = states.shape
    block_tokens = 1 if rows.longest == 1 else max(_BLOCK_TOKENS, triton.next_power_of_2(kept))
    grid = triton.cdiv(rows.longest, block_tokens), triton.cdiv(channels, _BLOCK_CHANNELS), len(rows.table)
    causal_conv_kernel[grid](
        x, weight.contiguous(), states, out, rows.table, states.stride(0),
        CHANNELS=channels, X_STRIDE=x.stride(0), KEPT=kept,
        BLOCK_TOKENS=block_tokens, BLOCK_CHANNELS=_BLOCK_CHANNELS, num_warps=4 if rows.longest == 1 else 8,
    )  # fmt: skip
    return out
