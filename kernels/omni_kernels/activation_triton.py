import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.fp8 import new_output
from omni_kernels.fp8_triton import store_output
from omni_kernels.layout import contiguous_tokens

_BLOCK = 2048


@triton.jit
def activation_kernel(
    x_ptr, up_ptr, out_ptr, fp8_scale_ptr, count,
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
    store_output(out_ptr + tokens * WIDTH + columns, out, inside, fp8_scale_ptr)


def _launch(x: Tensor, up: Tensor | None, fp8_scale: Tensor | None) -> Tensor:
    out = new_output(x, fp8_scale)
    x = _as_matrix(x)
    up = None if up is None else _as_matrix(up)
    tokens, width = x.shape
    block_columns = min(_BLOCK, triton.next_power_of_2(width))
    block_tokens = _BLOCK // block_columns
    activation_kernel[(triton.cdiv(tokens, block_tokens), triton.cdiv(width, block_columns))](
        x, up, out, fp8_scale, tokens,
        WIDTH=width, X_STRIDE=x.stride(0), UP_STRIDE=0 if up is None else up.stride(0),
        BLOCK_TOKENS=block_tokens, BLOCK_COLUMNS=block_columns, num_warps=8,
    )  # fmt: skip
    return out


def _as_matrix(x: Tensor) -> Tensor:
    return contiguous_tokens(x if x.ndim == 2 else x.reshape(-1, x.shape[-1]))


def gated_silu(gate: Tensor, up: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
    return _launch(gate, up, fp8_scale)


def relu_squared(x: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
    return _launch(x, None, fp8_scale)
