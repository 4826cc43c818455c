"""`torch.compile` for a stack of decoder layers. One layer's graph serves them all, so depth costs no compile time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from omni_models.layers.decoder import MixerState
from omni_models.layers.rope import Rope

_MOST_GRAPHS = 64  # in a process. Each width, dtype and set of adapters has a graph of its own.


def _call(layer: nn.Module, hidden_states: Tensor, rope: Rope, attend: MixerState, quantized_matmuls: bool) -> Tensor:
    return layer(hidden_states, rope, attend, quantized_matmuls=quantized_matmuls)


class CompiledLayers:
    """The compiled form of `run_layers`. A graph break is an error."""

    def __init__(self, **options: Any) -> None:
        self.call = torch.compile(_call, fullgraph=True, **options)

    def __call__(
        self,
        layers: Iterable[Any],
        hidden_states: Tensor,
        rope: Rope,
        attends: Sequence[MixerState],
        *,
        quantized_matmuls: bool = False,
    ) -> Tensor:
        rope = Rope(mark_dynamic(rope.cos, 0), mark_dynamic(rope.sin, 0))
        with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
            for layer in layers:
                attend = attends[layer.index]
                hidden_states = self.call(layer, mark_dynamic(hidden_states, 0), rope, attend, quantized_matmuls)
        return hidden_states


def mark_dynamic(tensor: Tensor, *dimensions: int) -> Tensor:
    """Tells the compiler that these sizes will change. Widths stay constants, which makes for better loops."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dimensions))
    return tensor
