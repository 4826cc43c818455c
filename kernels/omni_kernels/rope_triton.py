import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.layout import contiguous_heads


@triton.jit
def _gains(weight_ptr, inside, ZERO_CENTERED: tl.constexpr):
    weight = tl.load(weight_ptr, inside, 0.0).to(tl.float32)
    return weight + 1 if ZERO_CENTERED else weight


@triton.jit
def _norm_rope(
    x_ptr, weight_ptr, out_ptr, cos, sin, eps,
    HEADS: tl.constexpr, HEAD_STRIDE: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr, ZERO_CENTERED: tl.constexpr,
):  # fmt: skip
    """All heads of one token, at which both pointers point. Two halves of a head turn, and its rest does not."""
    HEAD_DIM: tl.constexpr = 2 * HALF + REST
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    x_ptr += heads * HEAD_STRIDE
    out_ptr += heads * HEAD_DIM
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < HEADS) & (columns < HALF)
    low = tl.load(x_ptr + columns, inside, 0.0).to(tl.float32)
    high = tl.load(x_ptr + columns + HALF, inside, 0.0).to(tl.float32)
    squares = tl.sum(low * low + high * high, 1)
    if REST > 0:
        rest_columns = 2 * HALF + tl.arange(0, triton.next_power_of_2(REST))[None, :]
        in_rest = (heads < HEADS) & (rest_columns < HEAD_DIM)
        rest = tl.load(x_ptr + rest_columns, in_rest, 0.0).to(tl.float32)
        squares += tl.sum(rest * rest, 1)

    if weight_ptr is not None:
        scale = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]
        low *= scale * _gains(weight_ptr + columns, columns < HALF, ZERO_CENTERED)
        high *= scale * _gains(weight_ptr + columns + HALF, columns < HALF, ZERO_CENTERED)
        if REST > 0:
            rest *= scale * _gains(weight_ptr + rest_columns, rest_columns < HEAD_DIM, ZERO_CENTERED)
    tl.store(out_ptr + columns, low * cos - high * sin, inside)
    tl.store(out_ptr + columns + HALF, high * cos + low * sin, inside)
    if REST > 0:
        tl.store(out_ptr + rest_columns, rest, in_rest)


@triton.jit
def qk_norm_rope_kernel(
    q_ptr, k_ptr, q_weight_ptr, k_weight_ptr, cos_ptr, sin_ptr, q_out_ptr, k_out_ptr, eps,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, REST: tl.constexpr, ZERO_CENTERED: tl.constexpr,
    Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr, Q_HEAD_STRIDE: tl.constexpr, K_HEAD_STRIDE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    cos = tl.load(cos_ptr + token * HALF + columns, columns < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + columns, columns < HALF, 0.0)
    if Q_HEADS > 0:
        q_ptr += token * Q_STRIDE
        q_out_ptr += token * Q_HEADS * (2 * HALF + REST)
        _norm_rope(q_ptr, q_weight_ptr, q_out_ptr, cos, sin, eps, Q_HEADS, Q_HEAD_STRIDE, HALF, REST, ZERO_CENTERED)
    k_ptr += token * K_STRIDE
    k_out_ptr += token * K_HEADS * (2 * HALF + REST)
    _norm_rope(k_ptr, k_weight_ptr, k_out_ptr, cos, sin, eps, K_HEADS, K_HEAD_STRIDE, HALF, REST, ZERO_CENTERED)


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    q, k = contiguous_heads(q), contiguous_heads(k)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    tokens, k_heads, head_dim = k.shape
    half = cos.shape[1]
    qk_norm_rope_kernel[(tokens,)](
        q, k, q_weight, k_weight, cos.contiguous(), sin.contiguous(), q_out, k_out, eps,
        Q_HEADS=q.shape[1], K_HEADS=k_heads, HALF=half, REST=head_dim - 2 * half, ZERO_CENTERED=zero_centered,
        Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0), Q_HEAD_STRIDE=q.stride(1), K_HEAD_STRIDE=k.stride(1),
        num_warps=16 if q.shape[1] * head_dim > 32 * 128 else 4,
    )  # fmt: skip
    return q_out, k_out
