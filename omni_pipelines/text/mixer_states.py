"""What a model's layers keep of a sequence: K/V in pages, or a recurrent state in a slot."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import omni_kernels as kernels
from omni_models.layers.decoder import MixerState
from omni_models.layers.delta_net import RecurrentState
from omni_models.llm.causal import CausalLM
from omni_pipelines.kv.state_pool import StatePool, StateShape
from omni_pipelines.kv.storage import PageShape


class LiveStates(NamedTuple):
    """The recurrent states that one forward pass updates."""

    pool: StatePool
    rows: Sequence[kernels.StateRow]


def page_shape(model: CausalLM, tokens: int) -> PageShape:
    return PageShape(
        layers=len(model.decoder_config().attention_layers),
        planes=2,
        tokens=tokens,
        kv_heads=model.spec.num_key_value_heads,
        head_dim=model.spec.head_dim,
        dtype=model.dtype,
    )


def state_shape(model: CausalLM) -> StateShape | None:
    """None for a model without recurrent layers."""
    delta_net = model.decoder_config().delta_net
    if delta_net is None:
        return None
    return StateShape(len(delta_net.layers), delta_net.conv_shape, delta_net.matrices_shape, model.dtype)


def with_states(
    model: CausalLM, attends: Iterable[MixerState], states: StatePool, rows: kernels.StateRows | kernels.FixedStateRows
) -> list[MixerState]:
    """An entry for each layer of a hybrid model. `attends` has those of its attention layers."""
    delta_net = model.decoder_config().delta_net
    assert delta_net is not None
    entries = list(attends)
    for index, conv_inputs, matrices in zip(sorted(delta_net.layers), states.conv_inputs, states.matrices, strict=True):
        entries.insert(index, RecurrentState(conv_inputs, matrices, rows))
    return entries
