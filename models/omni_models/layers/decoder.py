"""The one decoder layer. Both of Cosmos3's towers and every language model are stacks of it."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from omni_models.layers.attend import Attend
from omni_models.layers.attention import KeepKV, SelfAttention
from omni_models.layers.config import DecoderConfig
from omni_models.layers.delta_net import GatedDeltaNet, RecurrentState
from omni_models.layers.experts import SparseMLP
from omni_models.layers.fused import run_fused
from omni_models.layers.mlp import MLP
from omni_models.layers.norms import AddRMSNorm, Residual
from omni_models.layers.rope import Rope
from omni_models.layers.stack import LayerStack
from omni_models.layers.sublayer import Sublayer

MixerState = Attend | RecurrentState  # what one layer's token mixer knows of the earlier tokens
_CPU_MLP_TOKENS = 1024
_GPU_MLP_TOKENS = 8192  # enough to fill any GPU


class DecoderLayer(nn.Module):
    """A token mixer, which is attention or gated DeltaNet, and then an MLP, which is dense or has experts."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.is_last = index == config.num_layers - 1
        self.input_norm = AddRMSNorm(config.hidden_size, config.eps, config.zero_centered_norms)
        self.is_recurrent = config.delta_net is not None and index in config.delta_net.layers
        if config.delta_net and self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, config.delta_net)
        else:
            self.self_attn = SelfAttention(config)
        self.mlp_norm = AddRMSNorm(config.hidden_size, config.eps, config.zero_centered_norms)
        experts = config.experts
        self.mlp = SparseMLP(config, experts) if experts and index in experts.layers else MLP(config)

    @property
    def mixer(self) -> Sublayer:
        return self.linear_attn if self.is_recurrent else self.self_attn

    def forward(
        self,
        hidden_states: Tensor | Residual,
        rope: Rope,
        attend: MixerState | list[MixerState],
        *,
        quantized_matmuls: bool = False,
        keep_kv: KeepKV | None = None,
    ) -> Any:
        """Returns a tensor for a tensor, and a `Residual` for a `Residual`.

        Args:
            attend: This layer's, or a list for the whole stack, since cache-dit gives all layers the same arguments.
            quantized_matmuls: Quantize the activations and multiply in 8 bits, instead of dequantizing the weights.
            keep_kv: Receives the layer's K/V. The caller then wants only that, so the last layer stops there.
        """
        if isinstance(attend, list):
            attend = attend[self.index]
        if isinstance(hidden_states, Residual):
            return self._run(hidden_states, rope, attend, quantized_matmuls, keep_kv)
        return self._run(Residual(hidden_states), rope, attend, quantized_matmuls, keep_kv).total()

    def _run(
        self, x: Residual, rope: Rope, attend: MixerState, quantized_matmuls: bool, keep_kv: KeepKV | None
    ) -> Residual:
        out_dtype = x.stream.dtype if quantized_matmuls else None
        normed, stream = self.input_norm(x, self.mixer.input_quantization() if out_dtype else None)
        if keep_kv is not None and self.is_last:
            keep_kv(self.self_attn.kv_alone(normed, rope))
            return Residual(stream)
        if self.is_recurrent:
            attended = self.linear_attn(normed, attend, out_dtype)
        else:
            attended = self.self_attn(normed, rope, attend, out_dtype, keep_kv)
        del normed

        if torch.compiler.is_dynamo_compiling() or len(stream) <= mlp_tokens(stream.device):
            return self._feed_forward(stream, attended, out_dtype)
        count = -(-len(stream) // mlp_tokens(stream.device))
        parts = zip(stream.tensor_split(count), attended.tensor_split(count), strict=True)
        return Residual(torch.cat([self._feed_forward(*part, out_dtype).total() for part in parts]))

    def _feed_forward(self, stream: Tensor, attended: Tensor, out_dtype: torch.dtype | None) -> Residual:
        normed, stream = self.mlp_norm(Residual(stream, attended), self.mlp.input_quantization() if out_dtype else None)
        return Residual(stream, self.mlp(normed, out_dtype))


def mlp_tokens(device: torch.device) -> int:
    """A longer sequence goes through the MLP in pieces, which bounds its widest tensors.

    On a CPU that is faster too. malloc would map large tensors anew each time, and the page faults cost ten times as
    much as filling them.
    """
    return _CPU_MLP_TOKENS if device.type == "cpu" else _GPU_MLP_TOKENS


def decoder_stack(config: DecoderConfig) -> nn.ModuleList:
    return LayerStack(DecoderLayer(config, index) for index in range(config.num_layers))


def run_layers(
    layers: Iterable[nn.Module],
    hidden_states: Tensor,
    rope: Rope,
    attends: Sequence[MixerState],
    *,
    quantized_matmuls: bool = False,
    recompute: bool = False,
) -> Tensor:
    """hidden_states: [tokens, width]. `attends` has an entry for each layer.

    With `recompute`, the backward pass gets only each layer's input, and runs the layer again for the rest.
    """
    if recompute:
        for layer in layers:
            hidden_states = checkpoint(
                layer, hidden_states, rope, attends, use_reentrant=False, preserve_rng_state=False
            )
        return hidden_states
    if _suits_the_fused_op(layers, hidden_states):
        output = run_fused(list(layers), hidden_states, rope, attends, quantized_matmuls)
        if output is not None:
            return output
    residual = Residual(hidden_states)
    for layer in layers:
        if isinstance(layer, DecoderLayer):
            residual = layer(residual, rope, attends[layer.index], quantized_matmuls=quantized_matmuls)
        else:  # cache-dit has put one wrapper in the place of all layers, and that takes a tensor.
            residual = Residual(layer(residual.total(), rope, attends, quantized_matmuls=quantized_matmuls))
        del layer  # A streamed layer is freed before the next one is fetched.
    return residual.total()


def _suits_the_fused_op(layers: Iterable[nn.Module], hidden_states: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or not hidden_states.is_cpu or len(hidden_states) > _CPU_MLP_TOKENS:
        return False
    return isinstance(layers, nn.ModuleList) and all(type(layer) is DecoderLayer for layer in layers)
