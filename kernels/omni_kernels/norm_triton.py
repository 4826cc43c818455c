import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, out_ptr, total_ptr, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = (x + tl.load(residual_ptr + offsets, inside, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + offsets, total, inside)
        x = total.to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight, inside)


def _launch(x: Tensor, residual: Tensor | None, weight: Tensor, out: Tensor, total: Tensor | None, eps: float) -> None:
    tokens, width = x.shape
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    rms_norm_kernel[(tokens,)](x, residual, weight, out, total, eps, WIDTH=width, BLOCK=block, num_warps=warps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(x.contiguous(), None, weight, out, None, eps)
    return out


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    residual = residual.contiguous()
    out, total = torch.empty_like(residual), torch.empty_like(residual)
    _launch(x.contiguous(), residual, weight, out, total, eps)
    return out, total
