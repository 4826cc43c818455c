"""A stack of decoder layers as one op. On a CPU, the Python between a small batch's ops costs as much as they do."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.activation import relu_squared
from omni_kernels.attention import AttentionRows, attention
from omni_kernels.dispatch import op
from omni_kernels.linear import gated_linear, linear
from omni_kernels.norm import add_rms_norm
from omni_kernels.paged import PagedRows, paged_attention
from omni_kernels.quantized_linear import int8_gated_linear, int8_linear
from omni_kernels.rope import qk_norm_rope


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None
    weight_scale: Tensor | None = None  # for int8 weights


class Layer(NamedTuple):
    input_norm: Tensor
    q_norm: Tensor | None
    k_norm: Tensor | None
    mlp_norm: Tensor
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    gate: Projection | None  # Without one, the activation is relu². The MLP has no biases.
    up: Projection
    down: Projection
    keys: Tensor  # a prefix's [tokens, kv_heads, head_dim], or [pages, page_size, kv_heads, head_dim]
    values: Tensor
    eps: float


def _first_layer(args: tuple) -> tuple:
    hidden_states, cos, sin, layers, *rest = args
    return hidden_states, cos, sin, layers[:1], *rest


@op(triton=False, native=True, sample=_first_layer)
def fused_layers(
    hidden_states: Tensor,
    cos: Tensor,
    sin: Tensor,
    layers: Sequence[Layer],
    rows: AttentionRows | PagedRows,
    quantize_inputs: bool,
) -> Tensor:
    """hidden_states: [tokens, width]. With pages, each layer stores its K/V in them. With prefixes it is not causal."""

    def project(x: Tensor, projection: Projection) -> Tensor:
        weight, bias, scale = projection
        return linear(x, weight, bias) if scale is None else int8_linear(x, weight, scale, bias, quantize_inputs)

    def activations(x: Tensor, gate: Projection | None, up: Projection) -> Tensor:
        if gate is None:
            return relu_squared(project(x, up))
        if gate.weight_scale is None or up.weight_scale is None:
            return gated_linear(x, gate.weight, up.weight)
        return int8_gated_linear(x, gate.weight, gate.weight_scale, up.weight, up.weight_scale, quantize_inputs)

    stream, update = hidden_states, torch.zeros_like(hidden_states)
    for layer in layers:
        normed, stream = add_rms_norm(update, stream, layer.input_norm, layer.eps)
        q, k, v = (project(normed, own).unflatten(1, (-1, 2 * cos.shape[1])) for own in (layer.q, layer.k, layer.v))
        q, k = qk_norm_rope(q, k, layer.q_norm, layer.k_norm, cos, sin, layer.eps)
        attended = project(_attend(q, k, v, layer, rows).flatten(1), layer.o)
        normed, stream = add_rms_norm(attended, stream, layer.mlp_norm, layer.eps)
        update = project(activations(normed, layer.gate, layer.up), layer.down)
    return stream + update


def _attend(q: Tensor, k: Tensor, v: Tensor, layer: Layer, rows: AttentionRows | PagedRows) -> Tensor:
    if isinstance(rows, AttentionRows):
        return attention(q, k, v, layer.keys, layer.values, rows, False)
    slots = rows.slots // rows.page_size, rows.slots % rows.page_size
    layer.keys[slots] = k
    layer.values[slots] = v
    return paged_attention(q, layer.keys, layer.values, rows)
