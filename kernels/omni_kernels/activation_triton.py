from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.layout import contiguous_tokens
from omni_kernels.quantization import Quantization, Quantized, new_output
from omni_kernels.quantization_triton import output_arguments, scale_rows, store_output, whole_rows

_BLOCK = 2048


@triton.jit
def activation_kernel(
    x_ptr, up_ptr, out_ptr, fp8_scale_ptr, scales_ptr, count,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (tokens < count) & (columns < WIDTH)
    x = tl.load(x_ptr + tokens * X_STRIDE + columns, inside, 0.0).to(tl.float32)
    if up_ptr is not None:
        up = tl.load(up_ptr + tokens * UP_STRIDE + columns, inside, 0.0).to(tl.float32)
        out = x * tl.sigmoid(x) * up
    else:
        out = tl.where(x < 0, 0.0, x * x)  # Unlike `maximum`, this lets a NaN through.
    if scales_ptr is not None:
        out = scale_rows(out, out_ptr, scales_ptr, tokens, count)
    store_output(out_ptr + tokens * WIDTH + columns, out, inside, fp8_scale_ptr)


def _launch(x: Tensor, up: Tensor | None, quantization: Quantization) -> Any:
    out = new_output(x, quantization)
    x = _as_matrix(x)
    up = None if up is None else _as_matrix(up)
    tokens, width = x.shape
    block = whole_rows(min(width, _BLOCK)) | {"num_warps": 8}
    if isinstance(out, Quantized):  # A token's scale depends on all of its values.
        block = whole_rows(width)
    activation_kernel[(triton.cdiv(tokens, block["BLOCK_TOKENS"]), triton.cdiv(width, block["BLOCK_COLUMNS"]))](
        x, up, *output_arguments(out, quantization), tokens,
        WIDTH=width, X_STRIDE=x.stride(0), UP_STRIDE=0 if up is None else up.stride(0), **block,
    )  # fmt: skip
    return out


def _as_matrix(x: Tensor) -> Tensor:
    return contiguous_tokens(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def gated_silu(gate: Tensor, up: Tensor, quantization: Quantization = None) -> Any:
    return _launch(gate, up, quantization)


def relu_squared(x: Tensor, quantization: Quantization = None) -> Any:
    return _launch(x, None, quantization)
