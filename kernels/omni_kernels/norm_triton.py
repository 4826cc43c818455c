from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.quantization import Quantization, new_output
from omni_kernels.quantization_triton import output_arguments, scale_rows, store_output, whole_rows


@triton.jit
def rms_norm_kernel(
    x_ptr, residual_ptr, weight_ptr, total_ptr, out_ptr, fp8_scale_ptr, scales_ptr, count, eps,
    WIDTH: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, ZERO_CENTERED: tl.constexpr,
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
    if ZERO_CENTERED:
        weight += 1
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    out = x * inverse_rms * weight
    if scales_ptr is not None:
        out = scale_rows(out, out_ptr, scales_ptr, tokens, count)
    store_output(out_ptr + offsets, out, inside, fp8_scale_ptr)


def _launch(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    total: Tensor | None,
    eps: float,
    quantization: Quantization,
    zero_centered: bool,
) -> Any:
    out = new_output(x if total is None else total, quantization)
    tokens, width = x.shape
    block = whole_rows(width)
    rms_norm_kernel[(triton.cdiv(tokens, block["BLOCK_TOKENS"]),)](
        x.contiguous(), residual, weight, total, *output_arguments(out, quantization), tokens, eps,
        WIDTH=width, ZERO_CENTERED=zero_centered, **block,
    )  # fmt: skip
    return out


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, quantization: Quantization = None, zero_centered: bool = False
) -> Any:
    return _launch(x, None, weight, None, eps, quantization, zero_centered)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    quantization: Quantization = None,
    zero_centered: bool = False,
) -> tuple[Any, Tensor]:
    total = new_output(residual, None)
    return _launch(x, residual.contiguous(), weight, total, eps, quantization, zero_centered), total
