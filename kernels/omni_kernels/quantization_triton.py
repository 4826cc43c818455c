import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.quantization import FP8_MAX, INT8_MAX, SMALLEST_PEAK, Quantization, Quantized, new_output

_BLOCK = 2048
_FP8_MAX = tl.constexpr(FP8_MAX)
_INT8_MAX = tl.constexpr(INT8_MAX)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # A float32 this large has no fraction, so adding it rounds to the nearest even.


@triton.jit
def store_output(pointers, values, inside, fp8_scale_ptr):
    """Stores float32 values. With a scale they are quantized for an FP8 matmul, and a NaN stays one."""
    if fp8_scale_ptr is not None:
        values = values / tl.load(fp8_scale_ptr)
        values = tl.where(values > _FP8_MAX, _FP8_MAX, values)
        values = tl.where(values < -_FP8_MAX, -_FP8_MAX, values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def scale_rows(values, out_ptr, scales_ptr, rows, count):
    """Stores each row's scale, and returns the values in the range of `out_ptr`'s type.

    values: float32 [rows, width], whole rows padded with zeros; rows: [rows, 1], of which those below `count` exist.
    """
    # int8 has no NaN and `max` skips one, so a NaN makes the scale infinite, which spoils the matmul's row.
    magnitudes = tl.where(values == values, tl.abs(values), float("inf"))
    peaks = tl.maximum(tl.max(magnitudes, 1), _SMALLEST_PEAK)[:, None]
    if out_ptr.dtype.element_ty == tl.int8:
        scales = peaks / _INT8_MAX
        values = (values * (1 / scales) + _ROUNDER) - _ROUNDER
    else:
        scales = peaks / _FP8_MAX
        values *= 1 / scales
    tl.store(scales_ptr + rows, scales, rows < count)
    return values


def output_arguments(out: Tensor | Quantized, quantization: Quantization) -> tuple[Tensor, Quantization, Tensor | None]:
    """A kernel's `out_ptr`, `fp8_scale_ptr` and `scales_ptr`."""
    if isinstance(out, Quantized):
        return out.values, None, out.scales
    return out, quantization, None


def whole_rows(width: int) -> dict[str, int]:
    """Launch options for blocks that hold whole rows. Narrow models put several rows in one block."""
    block_columns = triton.next_power_of_2(width)
    block_tokens = max(1, _BLOCK // block_columns)
    warps = min(block_tokens * block_columns // 512, 16)
    return {"BLOCK_TOKENS": block_tokens, "BLOCK_COLUMNS": block_columns, "num_warps": warps}


@triton.jit
def to_fp8_kernel(x_ptr, out_ptr, fp8_scale_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    store_output(out_ptr + offsets, tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32), inside, fp8_scale_ptr)


@triton.jit
def quantize_rows_kernel(
    x_ptr, out_ptr, scales_ptr, count, WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (tokens < count) & (columns < WIDTH)
    offsets = tokens * WIDTH + columns
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    store_output(out_ptr + offsets, scale_rows(x, out_ptr, scales_ptr, tokens, count), inside, None)


def to_fp8(x: Tensor, fp8_scale: Tensor) -> Tensor:
    out = new_output(x, fp8_scale)
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    to_fp8_kernel[grid](x.contiguous(), out, fp8_scale, x.numel(), BLOCK=_BLOCK, num_warps=8)
    return out


def quantize_rows(x: Tensor, dtype: torch.dtype) -> Quantized:
    out = new_output(x, dtype)
    tokens, width = x.shape
    block = whole_rows(width)
    grid = (triton.cdiv(tokens, block["BLOCK_TOKENS"]),)
    quantize_rows_kernel[grid](x.contiguous(), *out, tokens, WIDTH=width, **block)
    return out
