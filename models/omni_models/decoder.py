"""The one decoder layer: both of Cosmos3's towers and every language model are stacks of it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.projections import Fp8Linear, Linear, fp8_input_scale, pack, project

KV = tuple[Tensor, ...]  # K and V, each [tokens, kv_heads, head_dim]. On Edge, the text's own K follows them
_TOKENS_PER_RUN = 1024


class Rope(NamedTuple):
    cos: Tensor  # float32 [tokens, head_dim / 2]
    sin: Tensor


class Residual(NamedTuple):
    """Hidden states as two terms. The next norm adds them, which saves a launch and a pass over memory."""

    stream: Tensor  # [tokens, width]
    update: Tensor | None = None

    def total(self) -> Tensor:
        return self.stream if self.update is None else self.stream + self.update


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` without the copy for a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


class Attend(Protocol):
    """How the tokens of one pass see each other and stored K/V. A layer names itself by its index.

    One with a true `fp8_products` asks for FP8 products in this pass. It takes a fifth argument, the FP8 scale.
    """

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


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class AddRMSNorm(RMSNorm):
    def forward(self, x: Residual, fp8_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """The norm of the sum, and the sum."""
        if x.update is None:
            return kernels.rms_norm(x.stream, self.weight, self.eps, fp8_scale), x.stream
        return kernels.add_rms_norm(x.update, x.stream, self.weight, self.eps, fp8_scale)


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
        self.input_norm = AddRMSNorm(width, config.eps)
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
        self.shares_input_scales = False  # whether the FP8 layers that read one input also quantize it alike

    @property
    def qkv_projs(self) -> list[nn.Module]:
        return [self.q_proj, self.k_proj, self.v_proj]

    @property
    def mlp_projs(self) -> list[nn.Module]:
        return [self.up_proj] if self.gate_proj is None else [self.gate_proj, self.up_proj]

    def forward(
        self, hidden_states: Tensor | Residual, rope: Rope, attend: Attend, export: Callable[[KV], None] | None = None
    ) -> Any:
        """The result has the form of `hidden_states`. With `export`, the pass is run for the K/V, which it is given."""
        if isinstance(hidden_states, Residual):
            return self._run(hidden_states, rope, attend, export)
        return self._run(Residual(hidden_states), rope, attend, export).total()

    def _run(self, x: Residual, rope: Rope, attend: Attend, export: Callable[[KV], None] | None) -> Residual:
        fp8 = x.stream.dtype if getattr(attend, "fp8_products", False) else None  # a pass's choice, never the module's
        normed, stream = self.input_norm(x, self._fp8_scale(self.qkv_projs, fp8))
        is_only_for_kv = export is not None and self.is_last
        projected = project(normed, self.qkv_projs[1:] if is_only_for_kv else self.qkv_projs, fp8)
        heads = [part.unflatten(1, (-1, self.head_dim)) for part in projected]  # [tokens, heads, head_dim]
        raw_k, v = heads[-2:]
        q, k = self.norm_rope(raw_k[:, :0] if is_only_for_kv else heads[0], raw_k, rope)
        if export is not None:
            export(self._exported(raw_k, k, v, rope))
        if is_only_for_kv:
            return Residual(stream)

        mixed_scale = () if fp8 is None else (self._fp8_scale([self.o_proj], fp8),)
        mixed = attend(self.index, q, k, v, *mixed_scale).flatten(1)
        if torch.compiler.is_dynamo_compiling() or not mixed.is_cpu or mixed.shape[0] <= _TOKENS_PER_RUN:
            return self._after_attention(mixed, stream, fp8)
        # malloc maps a large tensor anew each time, and the page faults cost ten times what filling it does.
        count = -(-len(mixed) // _TOKENS_PER_RUN)
        runs = zip(mixed.tensor_split(count), stream.tensor_split(count), strict=True)
        return Residual(torch.cat([self._after_attention(*run, fp8).total() for run in runs]))

    def _exported(self, raw_k: Tensor, k: Tensor, v: Tensor, rope: Rope) -> KV:
        v = v.contiguous()  # As a view, it would keep the whole fused product alive.
        if self.export_norm_rope is None:
            return k, v
        _, exported_k = self.export_norm_rope(raw_k[:, :0], raw_k, rope)
        return exported_k, v, k

    def _after_attention(self, mixed: Tensor, stream: Tensor, fp8: torch.dtype | None) -> Residual:
        (attended,) = project(mixed, [self.o_proj], fp8)
        normed, stream = self.mlp_norm(Residual(stream, attended), self._fp8_scale(self.mlp_projs, fp8))
        activate: Callable[..., Tensor] = kernels.relu_squared if self.gate_proj is None else kernels.gated_silu
        inner = activate(*project(normed, self.mlp_projs, fp8), self._fp8_scale([self.down_proj], fp8))
        (update,) = project(inner, [self.down_proj], fp8)
        return Residual(stream, update)

    def _fp8_scale(self, readers: Sequence[nn.Module], fp8: torch.dtype | None) -> Tensor | None:
        """The scale with which an op writes FP8 for these layers. With None, each quantizes its input itself."""
        if fp8 is None or (len(readers) > 1 and not self.shares_input_scales):
            return None
        return fp8_input_scale(readers)

    def pack_weights(self) -> None:
        pack(self.qkv_projs)
        pack(self.mlp_projs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.pack_weights()
        return self


def decoder_stack(config: DecoderConfig) -> nn.ModuleList:
    return nn.ModuleList(DecoderLayer(config, index) for index in range(config.num_layers))


def run_layers(layers: Iterable[nn.Module], hidden_states: Tensor, rope: Rope, attends: Iterable[Attend]) -> Tensor:
    """hidden_states: [tokens, width]. Each layer takes the next of `attends`."""
    residual = Residual(hidden_states)
    for layer, attend in zip(layers, attends, strict=False):
        if isinstance(layer, DecoderLayer):
            residual = layer(residual, rope, attend)
        else:  # cache-dit's wrapper, which takes the layers' place, needs a tensor.
            residual = Residual(layer(residual.total(), rope, attend))
    return residual.total()
