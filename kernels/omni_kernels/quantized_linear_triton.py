"""A matmul that reads 8-bit weights as they are stored, and applies the scales before it writes its result.

torch's int8 matmul writes int32 and leaves the scales to further passes, and torch has none for 16-bit activations.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.quantized_linear import fp8_library_linear, suits_fp8_library

_FEW_TOKENS = 16
_MANY_TOKENS = 1024  # An estimate of where cuBLAS gains more over our matmul than dequantizing the weight costs.
_DEQUANTIZED_COLUMNS = 4096
_BAND = tl.constexpr(16)  # Blocks go through this many tiles of tokens together, so that x stays in the L2 cache.


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def default_tile(x: Tensor) -> MatmulTile:
    if len(x) <= _FEW_TOKENS:
        return MatmulTile(16, 32, 256, 4, 4)
    if x.dtype.itemsize == 1:
        return MatmulTile(128, 128, 128, 8, 3)
    return MatmulTile(128, 128, 64, 8, 3)


@triton.jit(do_not_specialize=["count"])
def scaled_linear_kernel(
    x_ptr, x_scale_ptr, weight_ptr, weight_scale_ptr, bias_ptr, out_ptr, count,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    blocks_per_band = _BAND * tl.cdiv(OUTPUTS, BLOCK_OUTPUTS)
    first_tile = tl.program_id(0) // blocks_per_band * _BAND
    band_tiles = tl.minimum(tl.cdiv(count, BLOCK_TOKENS) - first_tile, _BAND)
    place = tl.program_id(0) % blocks_per_band
    tokens = (first_tile + place % band_tiles) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    outputs = place // band_tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    inputs = tl.arange(0, BLOCK_INPUTS)[None, :]

    # Rows past the end wrap around, which spares the loop a mask. Their results are not stored.
    x_ptrs = x_ptr + (tokens % count).to(tl.int64)[:, None] * INPUTS + inputs
    weight_ptrs = weight_ptr + (outputs % OUTPUTS)[:, None] * INPUTS + inputs
    sum_type: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty == tl.int8 else tl.float32
    sums = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], sum_type)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        if INPUTS % BLOCK_INPUTS == 0:
            x = tl.load(x_ptrs + first)
            weight = tl.load(weight_ptrs + first)
        else:
            x = tl.load(x_ptrs + first, first + inputs < INPUTS, 0.0)
            weight = tl.load(weight_ptrs + first, first + inputs < INPUTS, 0.0)
        # The weight comes first, since Hopper takes only that operand from registers, where it is converted.
        sums = tl.dot(weight.to(x.dtype), tl.trans(x), sums, out_dtype=sum_type)

    out = tl.trans(sums).to(tl.float32) * tl.load(weight_scale_ptr + outputs, outputs < OUTPUTS)[None, :]
    if x_scale_ptr is not None:
        out *= tl.load(x_scale_ptr + tokens, tokens < count)[:, None]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + outputs, outputs < OUTPUTS).to(tl.float32)[None, :]
    inside = (tokens[:, None] < count) & (outputs[None, :] < OUTPUTS)
    tl.store(out_ptr + tokens.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :], out, inside)


@triton.jit
def dequantize_kernel(weight_ptr, scale_ptr, out_ptr, INPUTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight_ptr + row * INPUTS + columns, columns < INPUTS, 0.0).to(tl.float32)
    tl.store(out_ptr + row * INPUTS + columns, values * tl.load(scale_ptr + row), columns < INPUTS)


def dequantize(weight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    outputs, inputs = weight.shape
    out = weight.new_empty(weight.shape, dtype=dtype)
    block = min(_DEQUANTIZED_COLUMNS, triton.next_power_of_2(inputs))
    dequantize_kernel[(outputs, triton.cdiv(inputs, block))](
        weight.contiguous(), weight_scale, out, INPUTS=inputs, BLOCK=block, num_warps=8
    )
    return out


def scaled_linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    if x_scale is not None and suits_fp8_library(x, weight, out_dtype):
        return fp8_library_linear(x, x_scale, weight, weight_scale, bias)
    if x_scale is None and (x.shape[0] >= _MANY_TOKENS or x.dtype == torch.float32):
        return F.linear(x, dequantize(weight, weight_scale, out_dtype), bias)
    return multiply(x, x_scale, weight, weight_scale, bias, out_dtype, tile=default_tile(x))


def multiply(
    x: Tensor,
    x_scale: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    *,
    tile: MatmulTile,
) -> Tensor:
    """`scaled_linear` by our kernel, with a given tile."""
    tokens = x.shape[0]
    outputs, inputs = weight.shape
    out = x.new_empty((tokens, outputs), dtype=out_dtype)
    scaled_linear_kernel[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs),)](
        x.contiguous(), x_scale, weight.contiguous(), weight_scale, bias, out, tokens,
        OUTPUTS=outputs, INPUTS=inputs, BLOCK_TOKENS=tile.tokens, BLOCK_OUTPUTS=tile.outputs, BLOCK_INPUTS=tile.inputs,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out
