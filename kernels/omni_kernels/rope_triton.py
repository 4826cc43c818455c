import triton
import triton.language as tl
from torch import Tensor

from omni_kernels.layout import contiguous_tokens


@triton.jit
def _norm_rope(x_ptr, weight_ptr, out_ptr, cos, sin, eps, HEADS: tl.constexpr, HALF: tl.constexpr):
    """All heads of one token, at which both pointers point."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    inside = (heads < HEADS) & (columns < HALF)
    offsets = heads * 2 * HALF + columns
    low = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    high = tl.load(x_ptr + offsets + HALF, inside, 0.0).to(tl.float32)
    if weight_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= scale * tl.load(weight_ptr + columns, columns < HALF, 0.0).to(tl.float32)
        high *= scale * tl.load(weight_ptr + columns + HALF, columns < HALF, 0.0).to(tl.float32)
    tl.store(out_ptr + offsets, low * cos - high * sin, inside)
    tl.store(out_ptr + offsets + HALF, high * cos + low * sin, inside)


@triton.jit
def qk_norm_rope_kernel(
    q_ptr, k_ptr, q_weight_ptr, k_weight_ptr, cos_ptr, sin_ptr, q_out_ptr, k_out_ptr, eps,
    Q_HEADS: tl.constexpr, K_HEADS: tl.constexpr, HALF: tl.constexpr, Q_STRIDE: tl.constexpr, K_STRIDE: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    cos = tl.load(cos_ptr + token * HALF + columns, columns < HALF, 0.0)
    sin = tl.load(sin_ptr + token * HALF + columns, columns < HALF, 0.0)
    if Q_HEADS > 0:
        q_out_ptr += token * Q_HEADS * 2 * HALF
        _norm_rope(q_ptr + token * Q_STRIDE, q_weight_ptr, q_out_ptr, cos, sin, eps, Q_HEADS, HALF)
    k_out_ptr += token * K_HEADS * 2 * HALF
    _norm_rope(k_ptr + token * K_STRIDE, k_weight_ptr, k_out_ptr, cos, sin, eps, K_HEADS, HALF)


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    q, k = contiguous_tokens(q), contiguous_tokens(k)
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    tokens, k_heads, head_dim = k.shape
    qk_norm_rope_kernel[(tokens,)](
        q, k, q_weight, k_weight, cos.contiguous(), sin.contiguous(), q_out, k_out, eps,
        Q_HEADS=q.shape[1], K_HEADS=k_heads, HALF=head_dim // 2, Q_STRIDE=q.stride(0), K_STRIDE=k.stride(0),
        num_warps=16 if q.shape[1] > 32 else 4,
    )  # fmt: skip
    return q_out, k_out
