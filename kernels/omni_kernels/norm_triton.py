import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.fp8 import new_output
from omni_kernels.fp8_triton import store_output

_SMALLEST_BLOCK = 2048  # Narrow models put several tokens in one block.


@triton.jit
def rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, total_ptr, fp8_scale_ptr, count, eps,
    WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (tokens < count) & (columns < WIDTH)
    offsets = tokens * WIDTH + columns
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = (x + tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offsets, total, inside)
        x = total.to(tl.float32)
    weight = tl.load(weight_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    store_output(out_ptr + offsets, x * inverse_rms * weight, inside, fp8_scale_ptr)


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    out: Tensor,
    total: Tensor | None,
    fp8_scale: Tensor | None,
    eps: float,
) -> None:
    tokens, width = x.shape
    block_columns = triton.next_power_of_2(width)
    block_tokens = max(1, _SMALLEST_BLOCK // block_columns)
    rms_norm_kernel[(triton.cdiv(tokens, block_tokens),)](
        x.contiguous(), residual, weight, out, total, fp8_scale, tokens, eps,
        WIDTH=width, BLOCK_TOKENS=block_tokens, BLOCK_COLUMNS=block_columns,
        num_warps=min(block_tokens * block_columns // 512, 16),
    )  # fmt: skip


def rms_norm(x: Tensor, weight: Tensor, eps: float, fp8_scale: Tensor | None = None) -> Tensor:
    out = new_output(x, fp8_scale)
    _launch(x, None, weight, out, None, fp8_scale, eps)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, fp8_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    out = new_output(residual, fp8_scale)
    total = new_output(residual, None)
    _launch(x, residual.contiguous(), weight, out, total, fp8_scale, eps)
    return out, total
