"""Per-head RMSNorm of queries and keys, fused with their rotation."""

import torch
from torch import Tensor

from omni_kernels.dispatch import needs_gradient, op
from omni_kernels.norm import normalized

_SMALL = 2**12  # elements, up to which the number of calls matters more than a copy


@op(native=True)
def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Normalize each head, unless its weight is None, then rotate its first half against its second.

    q, k: [tokens, heads, head_dim]; q may have no heads. cos, sin: float32 [tokens, head_dim / 2].
    """
    cos, sin = cos[:, None], sin[:, None]
    if q_weight is None and k_weight is None and not torch.compiler.is_dynamo_compiling() and q.numel() <= _SMALL:
        both = _norm_rope(torch.cat([q, k], 1), None, cos, sin, eps)
        return both[:, : q.shape[1]], both[:, q.shape[1] :]
    return _norm_rope(q, q_weight, cos, sin, eps), _norm_rope(k, k_weight, cos, sin, eps)


def _norm_rope(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    wide = x.float() if weight is None else normalized(x, weight, eps)
    low, high = wide.chunk(2, -1)
    if torch.compiler.is_dynamo_compiling() or needs_gradient(wide):
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)
    out = x.new_empty(x.shape, dtype=torch.float32)
    out_low, out_high = out.chunk(2, -1)
    torch.mul(low, cos, out=out_low).addcmul_(high, sin, value=-1)
    torch.mul(high, cos, out=out_high).addcmul_(low, sin)
    return out.to(x.dtype)
