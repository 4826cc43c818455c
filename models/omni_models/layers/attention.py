"""Grouped-query self-attention: the projections, the per-head norms and RoPE around an `Attend`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.attend import Attend
from omni_models.layers.config import DecoderConfig
from omni_models.layers.linear import Activations, Fp8Linear, Linear, input_quantization, project
from omni_models.layers.norms import NormRope
from omni_models.layers.rope import Rope
from omni_models.layers.sublayer import Sublayer

# K and V, each [tokens, kv_heads, head_dim]. On Edge a third tensor follows: the keys that the text itself sees.
KV = tuple[Tensor, ...]
KeepKV = Callable[[KV], None]


class SelfAttention(Sublayer):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        linear = Fp8Linear if config.fp8 else Linear
        width, head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.head_dim = head_dim
        self.has_output_gate = config.output_gate
        self.q_proj = linear(width, config.num_heads * head_dim * (2 if config.output_gate else 1), bias)
        self.k_proj = linear(width, config.num_kv_heads * head_dim, bias)
        self.v_proj = linear(width, config.num_kv_heads * head_dim, bias)
        self.o_proj = linear(config.num_heads * head_dim, width, bias and config.output_bias)
        self.norm_rope = NormRope(
            head_dim, config.eps, q_norm=config.qk_norm, k_norm=config.qk_norm, zero_centered=config.zero_centered_norms
        )
        self.export_norm_rope = None
        if config.export_k_norm:
            self.export_norm_rope = NormRope(head_dim, config.eps, q_norm=False, k_norm=True)

    @property
    def input_projections(self) -> list[nn.Module]:
        return [self.q_proj, self.k_proj, self.v_proj]

    def forward(
        self,
        x: Activations,
        rope: Rope,
        attend: Attend,
        out_dtype: torch.dtype | None = None,
        keep_kv: KeepKV | None = None,
    ) -> Tensor:
        """x: [tokens, width]. `keep_kv` is given this forward pass's K/V, for a caller that caches it."""
        raw_q, raw_k, v = self._heads(x, self.input_projections, out_dtype)
        gate = None
        if self.has_output_gate:  # Each head's gate follows its query.
            raw_q, gate = raw_q[:, 0::2], raw_q[:, 1::2]
        q, k = self.norm_rope(raw_q, raw_k, rope)
        if keep_kv is not None:
            keep_kv(self._kv_to_keep(raw_k, k, v, rope))
        quantization = input_quantization([self.o_proj]) if out_dtype else None
        if gate is None:
            # Attention can apply a static scale. A token's own depends on all heads, which no block of the kernel has.
            mixed = attend(q, k, v, quantization if isinstance(quantization, Tensor) else None).flatten(1)
        else:
            mixed = kernels.gated_sigmoid(gate, attend(q, k, v, None), quantization)
        (output,) = project(mixed, [self.o_proj], out_dtype)
        return output

    def kv_alone(self, x: Tensor, rope: Rope) -> KV:
        """What `forward` would give to `keep_kv`, without the queries, the attention or the output."""
        raw_k, v = self._heads(x, [self.k_proj, self.v_proj])
        _, k = self.norm_rope(_no_heads(raw_k), raw_k, rope)
        return self._kv_to_keep(raw_k, k, v, rope)

    def _heads(
        self, x: Activations, linears: Sequence[nn.Module], out_dtype: torch.dtype | None = None
    ) -> list[Tensor]:
        """Each projection of x, as [tokens, heads, head_dim]."""
        return [part.unflatten(1, (-1, self.head_dim)) for part in project(x, linears, out_dtype)]

    def _kv_to_keep(self, raw_k: Tensor, k: Tensor, v: Tensor, rope: Rope) -> KV:
        v = v.contiguous()  # As a view, it would keep the fused matmul's whole result alive.
        if self.export_norm_rope is None:
            return k, v
        _, exported_k = self.export_norm_rope(_no_heads(raw_k), raw_k, rope)
        return exported_k, v, k


def _no_heads(like: Tensor) -> Tensor:
    """Empty queries, with which the fused norm and RoPE computes only the keys."""
    return like[:, :0]
