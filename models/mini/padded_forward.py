"""Cosmos3's forward pass on padded batches, for training.

The product's pass is ragged and writes in place, which autograd cannot follow, and diffusers' takes one sample at a
time. This one runs on the weights of diffusers' class, so `mini` owes nothing to the code it is used to test.
"""

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn

from mini.training import FAST_DTYPE

Rope = tuple[Tensor, Tensor]


def _norm(norm: nn.Module, x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)  # type: ignore[arg-type]


def _heads(projection: nn.Module, x: Tensor, head_dim: int) -> Tensor:
    return projection(x).unflatten(-1, (-1, head_dim)).transpose(1, 2)  # [batch, heads, tokens, head_dim]


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    low, high = x.chunk(2, -1)
    return (x * rope[0][:, None] + torch.cat([-high, low], -1) * rope[1][:, None]).to(FAST_DTYPE)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    grouped = (q * q.shape[-1] ** -0.5).reshape(*k.shape[:2], -1, q.shape[-1])
    scores = (grouped @ k.mT).view(*q.shape[:3], -1).float() + bias
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    mixed = (weights.view(*grouped.shape[:3], -1).to(v.dtype) @ v).view(q.shape) / weights.sum(-1, keepdim=True)
    return mixed.transpose(1, 2).flatten(2)


@torch.compile(dynamic=True)
def _text_layer(layer: Cosmos3OmniTransformer, x: Tensor, rope: Rope, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attn, normed = layer.self_attn, _norm(layer.input_layernorm, x)
    q = _rotate(_norm(attn.norm_q, _heads(attn.to_q, normed, attn.head_dim)), rope)
    k = _rotate(_norm(attn.norm_k, _heads(attn.to_k, normed, attn.head_dim)), rope)
    v = _heads(attn.to_v, normed, attn.head_dim)
    x = x + attn.to_out(_attend(q, k, v, bias))
    return x + layer.mlp(_norm(layer.post_attention_layernorm, x)), k, v


@torch.compile(dynamic=True)
def _media_layer(
    layer: Cosmos3OmniTransformer, x: Tensor, rope: Rope, text_k: Tensor, text_v: Tensor, bias: Tensor
) -> Tensor:
    attn, normed = layer.self_attn, _norm(layer.input_layernorm_moe_gen, x)
    q = _rotate(_norm(attn.norm_added_q, _heads(attn.add_q_proj, normed, attn.head_dim)), rope)
    k = _rotate(_norm(attn.norm_added_k, _heads(attn.add_k_proj, normed, attn.head_dim)), rope)
    v = _heads(attn.add_v_proj, normed, attn.head_dim)
    x = x + attn.to_add_out(_attend(q, torch.cat([text_k, k], 2), torch.cat([text_v, v], 2), bias))
    return x + layer.mlp_moe_gen(_norm(layer.post_attention_layernorm_moe_gen, x))


def read_text(model: Cosmos3OmniTransformer, ids: Tensor, depth: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Hidden state, K and V of the first `depth` layers, for right-padded ids [batch, tokens]."""
    count = ids.shape[1]
    rope = model.rotary_emb(torch.arange(count)[None], "cpu", torch.float32)
    causal = torch.full((count, count), -torch.inf).triu(1)
    x, states = model.embed_tokens(ids), []
    for layer in model.layers[:depth]:
        states.append(_text_layer(layer, x, rope, causal))
        x = states[-1][0]
    return states


def predict_velocity(
    model: Cosmos3OmniTransformer,
    text_kv: list[tuple[Tensor, Tensor]],
    text_lengths: Tensor,  # [batch]
    patches: Tensor,  # [batch, frames, rows, columns, patch]
    frames: Tensor,  # [batch, frames]: each frame's index in its video
    timesteps: Tensor,  # [batch]
    noisy: Tensor,  # [batch, frames]
) -> Tensor:
    _, _, rows, columns, _ = patches.shape
    start = text_lengths[:, None] + model.config.unified_3d_mrope_temporal_modality_margin
    axes = torch.broadcast_tensors(
        (start + frames)[..., None, None], torch.arange(rows)[:, None], torch.arange(columns)
    )
    rope = model.rotary_emb(torch.stack(axes).flatten(2), "cpu", torch.float32)
    with torch.autocast("cpu", enabled=False):
        time = model.time_embedder(model.time_proj(timesteps * model.config.timestep_scale))
        x = (model.proj_in(patches) + (time[:, None] * noisy[..., None])[:, :, None, None]).flatten(1, 3)
    padding = torch.arange(text_kv[0][0].shape[2]) >= text_lengths[:, None]
    bias = F.pad(torch.where(padding, -torch.inf, 0), (0, x.shape[1]))[:, None, None]
    for layer, (k, v) in zip(model.layers, text_kv, strict=True):
        x = _media_layer(layer, x, rope, k, v, bias)
    with torch.autocast("cpu", enabled=False):
        return model.proj_out(_norm(model.norm_moe_gen, x)).view(patches.shape)
