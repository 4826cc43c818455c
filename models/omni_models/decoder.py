"""The one decoder layer: both of Cosmos3's towers and every language model are stacks of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

import omni_kernels as kernels

KV = tuple[Tensor, ...]  # K and V, each [tokens, kv_heads, head_dim]. On Edge, the text's own K follows them
_TOKENS_PER_RUN = 1024


class Rope(NamedTuple):
    cos: Tensor  # float32 [tokens, head_dim / 2]
    sin: Tensor


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` without the copy for a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class Attend(Protocol):
    """How the tokens of one pass see each other and stored K/V. A layer names itself by its index."""

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class DecoderConfig:
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    eps: float
    gated: bool = True  # gated SiLU, or else relu²
    attention_bias: bool = False
    output_bias: bool = True  # with `attention_bias`. Qwen2 has none there
    qk_norm: bool = True
    fp8: bool = False
    export_k_norm: bool = False  # Edge: the keys that media tokens see have a norm that the text's own keys lack


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


class Fp8Linear(nn.Linear):
    """As NVIDIA publishes it: E4M3 with one scale for the weight and one for the input. `.to(dtype)` leaves it so."""

    def __init__(self, in_features: int, out_features: int, bias: bool) -> None:
        super().__init__(in_features, out_features, bias, device="meta")
        self.weight = nn.Parameter(torch.empty(self.weight.shape, dtype=torch.float8_e4m3fn), requires_grad=False)
        self.weight_scale, self.input_scale = (nn.Parameter(torch.ones((), dtype=torch.float32)) for _ in range(2))

    def forward(self, x: Tensor, native: bool = False) -> Tensor:
        if native:
            out = kernels.fp8_linear(x, self.weight, self.input_scale, self.weight_scale)
            return out if self.bias is None else out + self.bias.to(x.dtype)
        weight = self.weight.float().mul_(self.weight_scale).to(x.dtype)
        return kernels.linear(x, weight, None if self.bias is None else self.bias.to(x.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(moving_only(fn), recurse)


def moving_only(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `.to()` does to a tensor, without its change of dtype."""

    def move(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

    return move


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class AddRMSNorm(RMSNorm):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return kernels.add_rms_norm(x, residual, self.weight, self.eps)


class NormRope(nn.Module):
    """Owns the per-head norms' weights, so that offload hooks fetch them before the fused op reads them."""

    def __init__(self, head_dim: int, eps: float, *, q_norm: bool, k_norm: bool) -> None:
        super().__init__()
        self.q_weight = nn.Parameter(torch.ones(head_dim)) if q_norm else None
        self.k_weight = nn.Parameter(torch.ones(head_dim)) if k_norm else None
        self.eps = eps

    def forward(self, q: Tensor, k: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        return kernels.qk_norm_rope(q, k, self.q_weight, self.k_weight, rope.cos, rope.sin, self.eps)


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        width, head_dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.index, self.is_last, self.head_dim = index, index == config.num_layers - 1, head_dim
        linear = Fp8Linear if config.fp8 else Linear
        self.input_norm = RMSNorm(width, config.eps)
        self.q_proj = linear(width, config.num_heads * head_dim, bias)
        self.k_proj = linear(width, config.num_kv_heads * head_dim, bias)
        self.v_proj = linear(width, config.num_kv_heads * head_dim, bias)
        self.o_proj = linear(config.num_heads * head_dim, width, bias and config.output_bias)
        self.norm_rope = NormRope(head_dim, config.eps, q_norm=config.qk_norm, k_norm=config.qk_norm)
        self.export_norm_rope = (
            NormRope(head_dim, config.eps, q_norm=False, k_norm=True) if config.export_k_norm else None
        )
        self.mlp_norm = AddRMSNorm(width, config.eps)
        self.gate_proj = linear(width, config.intermediate_size, bias=False) if config.gated else None
        self.up_proj = linear(width, config.intermediate_size, bias=False)
        self.down_proj = linear(config.intermediate_size, width, bias=False)

    def forward(
        self, hidden_states: Tensor, rope: Rope, attend: Attend, export: Callable[[KV], None] | None = None
    ) -> Tensor:
        """hidden_states: [tokens, width]. With `export`, the pass is run for its K/V, which each layer hands over."""
        heads = (hidden_states.shape[0], -1, self.head_dim)
        native = (True,) if getattr(attend, "fp8_products", False) else ()  # a pass's choice, never the module's
        normed = self.input_norm(hidden_states)
        k, v = self.k_proj(normed, *native).view(heads), self.v_proj(normed, *native).view(heads)
        if export is not None:
            _, own_k = self.norm_rope(k[:, :0], k, rope)
            export((self.export_norm_rope(k[:, :0], k, rope)[1], v, own_k) if self.export_norm_rope else (own_k, v))
            if self.is_last:
                return hidden_states
        q, k = self.norm_rope(self.q_proj(normed, *native).view(heads), k, rope)
        mixed = attend(self.index, q, k, v).flatten(1)
        if torch.compiler.is_dynamo_compiling() or not mixed.is_cpu or mixed.shape[0] <= _TOKENS_PER_RUN:
            return self._after_attention(mixed, hidden_states, *native)
        # malloc maps a large tensor anew each time, and the page faults cost ten times what filling it does.
        runs = (x.tensor_split(-(-len(mixed) // _TOKENS_PER_RUN)) for x in (mixed, hidden_states))
        return torch.cat([self._after_attention(*run, *native) for run in zip(*runs, strict=True)])

    def _after_attention(self, mixed: Tensor, residual: Tensor, *native: bool) -> Tensor:
        normed, hidden_states = self.mlp_norm(self.o_proj(mixed, *native), residual)
        up, gate_proj = self.up_proj(normed, *native), self.gate_proj
        inner = kernels.relu_squared(up) if gate_proj is None else kernels.gated_silu(gate_proj(normed, *native), up)
        return hidden_states + self.down_proj(inner, *native)


def decoder_stack(config: DecoderConfig) -> nn.ModuleList:
    return nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))
