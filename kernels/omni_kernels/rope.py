"""Per-head RMSNorm of queries and keys, fused with their rotation."""

import torch
from torch import Tensor

from omni_kernels.dispatch import CHECKED_TOKENS, needs_gradient, op
from omni_kernels.norm import normalized

_SMALL = 2**12  # elements, up to which the number of calls matters more than a copy


def _first_tokens(args: tuple) -> tuple:
    q, k, q_weight, k_weight, cos, sin, *rest = args
    if len(q) <= CHECKED_TOKENS:
        return args
    q, k, cos, sin = (x[:CHECKED_TOKENS] for x in (q, k, cos, sin))
    return q, k, q_weight, k_weight, cos, sin, *rest


@op(native=True, sample=_first_tokens)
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
    """Normalize each head, unless its weight is None, then rotate its first `pairs` values against the next `pairs`.

    q, k: [tokens, heads, head_dim]; q may have no heads. cos, sin: float32 [tokens, pairs]. In partial RoPE the pairs
    do not fill the head, and the rest of it is not rotated.
    """
    cos, sin = cos[:, None], sin[:, None]
    if q_weight is None and k_weight is None and not torch.compiler.is_dynamo_compiling() and q.numel() <= _SMALL:
        both = _norm_rope(torch.cat([q, k], 1), None, cos, sin, eps, zero_centered)
        return both[:, : q.shape[1]], both[:, q.shape[1] :]
    return _norm_rope(q, q_weight, cos, sin, eps, zero_centered), _norm_rope(k, k_weight, cos, sin, eps, zero_centered)


def _norm_rope(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float, zero_centered: bool) -> Tensor:
    wide = x.float() if weight is None else normalized(x, weight, eps, zero_centered)
    pairs = cos.shape[-1]
    sizes = [pairs, pairs, x.shape[-1] - 2 * pairs]
    low, high, rest = wide.split_with_sizes(sizes, -1)
    if torch.compiler.is_dynamo_compiling() or needs_gradient(wide):
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)
    out = x.new_empty(x.shape, dtype=torch.float32)
    out_low, out_high, out_rest = out.split_with_sizes(sizes, -1)
    torch.mul(low, cos, out=out_low).addcmul_(high, sin, value=-1)
    torch.mul(high, cos, out=out_high).addcmul_(low, sin)
    if rest.numel():
        out_rest.copy_(rest)
    return out.to(x.dtype)
