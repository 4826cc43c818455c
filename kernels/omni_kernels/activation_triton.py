from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.layout import contiguous_heads, contiguous_tokens
from omni_kernels.quantization import Quantization, Quantized, new_output
from omni_kernels.quantization_triton import output_arguments, scale_rows, store_output, whole_rows

_BLOCK = 2048


@triton.jit
def activation_kernel(
    x_ptr, up_ptr, out_ptr, fp8_scale_ptr, scales_ptr, count,
    WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, UP_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, HEAD_DIM: tl.constexpr, HEAD_STRIDE: tl.constexpr,
):  # fmt: skip
    """With a HEAD_DIM, x is attention's gate, whose heads lie apart, and the activation is the sigmoid."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (tokens < count) & (columns < WIDTH)
    x_columns = columns
    if HEAD_DIM > 0:
        x_columns = columns // HEAD_DIM * HEAD_STRIDE + columns % HEAD_DIM
    x = tl.load(x_ptr + tokens * X_STRIDE + x_columns, inside, 0.0).to(tl.float32)
    if up_ptr is not None:
        up = tl.load(up_ptr + tokens * UP_STRIDE + columns, inside, 0.0).to(tl.float32)
        out = tl.sigmoid(x) * up if HEAD_DIM > 0 else x * tl.sigmoid(x) * up
    else:
        out = tl.where(x < 0, 0.0, x * x)  # Unlike `maximum`, this lets a NaN through.
    if scales_ptr is not None:
        out = scale_rows(out, out_ptr, scales_ptr, tokens, count)
    store_output(out_ptr + tokens * WIDTH + columns, out, inside, fp8_scale_ptr)


def _launch(x: Tensor, up: Tensor | None, quantization: Quantization) -> Any:
    out = new_output(x, quantization)
    x = _as_matrix(x)
    up = None if up is None else _as_matrix(up)
    return _launch_into(out, x, up, x.shape[1], quantization, HEAD_DIM=0, HEAD_STRIDE=0)


def _launch_into(out: Any, x: Tensor, up: Tensor | None, width: int, quantization: Quantization, **heads: int) -> Any:
    tokens = len(x)
    block = whole_rows(min(width, _BLOCK)) | {"num_warps": 8}
    if isinstance(out, Quantized):  # A token's scale depends on all of its values.
        block = whole_rows(width)
    activation_kernel[(triton.cdiv(tokens, block["BLOCK_TOKENS"]), triton.cdiv(width, block["BLOCK_COLUMNS"]))](
        x, up, *output_arguments(out, quantization), tokens,
        WIDTH=width, X_STRIDE=x.stride(0), UP_STRIDE=0 if up is None else up.stride(0), **block, **heads,
    )  # fmt: skip
    return out


def _as_matrix(x: Tensor) -> Tensor:
    return contiguous_tokens(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def gated_silu(gate: Tensor, up: Tensor, quantization: Quantization = None) -> Any:
    return _launch(gate, up, quantization)


def gated_sigmoid(gate: Tensor, x: Tensor, quantization: Quantization = None) -> Any:
    gate, x = contiguous_heads(gate), contiguous_tokens(x).flatten(1)
    out = new_output(x, quantization)
    return _launch_into(out, gate, x, x.shape[1], quantization, HEAD_DIM=gate.shape[2], HEAD_STRIDE=gate.stride(1))


def relu_squared(x: Tensor, quantization: Quantization = None) -> Any:
    return _launch(x, None, quantization)
