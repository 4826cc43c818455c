"""A grouped matmul whose blocks find their own expert, so that its grid depends only on shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def grouped_linear_kernel(
    x_ptr, weights_ptr, ends_ptr, out_ptr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """Each expert's rows are cut into tiles, and the tiles of all experts are numbered in order."""
    tile, experts = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS)
    ends = tl.load(ends_ptr + experts, experts < EXPERTS, 0).to(tl.int32)
    starts = tl.load(ends_ptr + experts - 1, (experts > 0) & (experts < EXPERTS), 0).to(tl.int32)
    tiles = tl.cdiv(ends - starts, BLOCK_ROWS)
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    start = tl.sum(tl.where(experts == expert, starts, 0), 0)
    end = tl.sum(tl.where(experts == expert, ends, 0), 0)
    own_tile = tile - tl.sum(tl.where(is_earlier, tiles, 0), 0)

    rows = (start + own_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    outputs = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    inputs = tl.arange(0, BLOCK_INPUTS)
    x_ptrs = x_ptr + rows.to(tl.int64) * INPUTS + inputs[None, :]
    weight_ptrs = weights_ptr + (expert.to(tl.int64) * OUTPUTS + outputs) * INPUTS + inputs[:, None]
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        is_input = first + inputs < INPUTS
        x = tl.load(x_ptrs + first, (rows < end) & is_input[None, :], 0.0)
        weight = tl.load(weight_ptrs + first, is_input[:, None] & (outputs < OUTPUTS), 0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")
    tl.store(out_ptr + rows.to(tl.int64) * OUTPUTS + outputs, total, (rows < end) & (outputs < OUTPUTS))


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    rows = len(x)
    experts, outputs, inputs = weights.shape
    # Decoding fills few of a tile's rows, but it is bound by reading the weights, so one tile serves prefill too.
    block_rows, block_inputs = (16, 16) if x.dtype == torch.float32 else (64, 64)
    block_outputs = 64
    most_tiles = rows // block_rows + min(rows, experts)  # Each expert in use ends with at most one partial tile.
    out = x.new_empty(rows, outputs)
    grouped_linear_kernel[(most_tiles, triton.cdiv(outputs, block_outputs))](
        x.contiguous(), weights.contiguous(), ends.contiguous(), out,
        EXPERTS=experts, OUTPUTS=outputs, INPUTS=inputs, BLOCK_EXPERTS=triton.next_power_of_2(experts),
        BLOCK_ROWS=block_rows, BLOCK_OUTPUTS=block_outputs, BLOCK_INPUTS=block_inputs, num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
