import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.fp8 import FP8_MAX, new_output

_BLOCK = 2048
_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def store_output(pointers, values, inside, fp8_scale_ptr):
    """Stores float32 values. With a scale they are quantized for an FP8 product, and a NaN stays one."""
    if fp8_scale_ptr is not None:
        values = values / tl.load(fp8_scale_ptr)
        values = tl.where(values > _FP8_MAX, _FP8_MAX, values)
        values = tl.where(values < -_FP8_MAX, -_FP8_MAX, values)
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def to_fp8_kernel(x_ptr, out_ptr, fp8_scale_ptr, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    store_output(out_ptr + offsets, tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32), inside, fp8_scale_ptr)


def to_fp8(x: Tensor, fp8_scale: Tensor) -> Tensor:
    out = new_output(x, fp8_scale)
    grid = (triton.cdiv(x.numel(), _BLOCK),)
    to_fp8_kernel[grid](x.contiguous(), out, fp8_scale, x.numel(), BLOCK=_BLOCK, num_warps=8)
    return out
