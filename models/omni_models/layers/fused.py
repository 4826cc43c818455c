"""Runs a stack of layers as one native op, when calling their modules would do nothing more than that op does.

It looks at the modules in every forward pass, so that no hook, adapter or new weight is missed. That happens for each
decoded token, so it reads their own dicts, which is many times faster than `getattr`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.attend import PagedAttention, PrefixAttention
from omni_models.layers.attention import SelfAttention
from omni_models.layers.linear import DynamicLinear, Linear, is_unhooked
from omni_models.layers.mlp import MLP
from omni_models.layers.norms import AddRMSNorm, NormRope
from omni_models.layers.rope import Rope

_PARTS = (AddRMSNorm, SelfAttention, AddRMSNorm, MLP)  # A subclass, or a parametrized module, may do something else.


def run_fused(
    layers: Sequence[nn.Module], hidden_states: Tensor, rope: Rope, attends: Sequence[object], quantized_matmuls: bool
) -> Tensor | None:
    """`layers` are `DecoderLayer`s, and `attends` has an entry for each. None if the modules have to be called."""
    if kernels.fused_layers.backend(hidden_states.device) != "native":
        return None
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    described = []
    for layer, attend in zip(layers, attends, strict=True):
        stored = _stored_kv(attend)
        if stored is None or (plain := _plain_layer(layer, *stored)) is None:
            return None
        described.append(plain)
    if 2 * rope.cos.shape[1] != described[0].keys.shape[-1]:  # The op has no partial RoPE.
        return None
    first: Any = attends[0]
    return kernels.fused_layers(hidden_states, *rope, described, first.rows, quantized_matmuls)


def _stored_kv(attend: object) -> Sequence[Tensor] | None:
    if type(attend) is PagedAttention and attend.sources is None:
        return attend.pages.unbind()
    if type(attend) is PrefixAttention and not attend.causal and attend.backend is None:
        return None if attend.prefix_k is None or attend.prefix_v is None else (attend.prefix_k, attend.prefix_v)
    return None


def _is_plain(linear: Any) -> bool:
    """A parametrization changes the module's class, and torchao the weight's."""
    weight = linear._parameters.get("weight")
    if type(linear) is DynamicLinear:
        return weight.dtype == torch.int8
    return type(linear) is Linear and type(weight) is nn.Parameter


def _plain_layer(layer: Any, keys: Tensor, values: Tensor) -> kernels.Layer | None:
    parts = layer._modules
    if tuple(map(type, parts.values())) != _PARTS:
        return None
    if parts["self_attn"].has_output_gate or parts["input_norm"].zero_centered:
        return None
    children = parts["self_attn"]._modules | parts["mlp"]._modules
    if type(children["norm_rope"]) is not NormRope:
        return None
    if not all(map(is_unhooked, (layer, *parts.values(), *children.values()))):
        return None
    linears = {name: module for name, module in children.items() if name.endswith("_proj")}
    if not all(map(_is_plain, linears.values())):
        return None

    projections = {name: kernels.Projection(**linear._parameters) for name, linear in linears.items()}
    head_norms = children["norm_rope"]._parameters
    return kernels.Layer(
        parts["input_norm"]._parameters["weight"],
        head_norms.get("q_weight"),
        head_norms.get("k_weight"),
        parts["mlp_norm"]._parameters["weight"],
        projections["q_proj"],
        projections["k_proj"],
        projections["v_proj"],
        projections["o_proj"],
        projections.get("gate_proj"),
        projections["up_proj"],
        projections["down_proj"],
        keys,
        values,
        parts["input_norm"].eps,
    )
