"""Cosmos3's forward pass on padded batches, for training.

It runs on the weights of diffusers' class, whose own pass takes one sample at a time. It does not use this package's
transformer, so that `mini` owes nothing to the code that it is used to test.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from diffusers import Cosmos3OmniTransformer
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from mini.training import FAST_DTYPE

Rope = tuple[Tensor, Tensor]
KV = tuple[Tensor, Tensor]  # each [batch, heads, tokens, head_dim]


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


def _media_kv(layer: Cosmos3OmniTransformer, normed: Tensor, rope: Rope) -> KV:
    attn = layer.self_attn
    k = _rotate(_norm(attn.norm_added_k, _heads(attn.add_k_proj, normed, attn.head_dim)), rope)
    return k, _heads(attn.add_v_proj, normed, attn.head_dim)


@torch.compile(dynamic=True)
def _media_layer(
    layer: Cosmos3OmniTransformer, x: Tensor, rope: Rope, past: KV, bias: Tensor, has_value: Tensor
) -> tuple[Tensor, KV]:
    """The next hidden state, and `past` with these tokens' K/V after it."""
    attn, normed = layer.self_attn, _norm(layer.input_layernorm_moe_gen, x)
    q = _rotate(_norm(attn.norm_added_q, _heads(attn.add_q_proj, normed, attn.head_dim)), rope)
    k, v = _append(past, _media_kv(layer, normed, rope), has_value)
    x = x + attn.to_add_out(_attend(q, k, v, bias))
    return x + layer.mlp_moe_gen(_norm(layer.post_attention_layernorm_moe_gen, x)), (k, v)


def _append(past: KV, new: KV, has_value: Tensor) -> KV:
    return torch.cat([past[0], new[0]], 2), torch.cat([past[1], new[1] * has_value[:, None, :, None]], 2)


def tokenize(tokenizer: PreTrainedTokenizerFast, prompts: list[str]) -> tuple[Tensor, Tensor]:
    """Right-padded ids [batch, tokens] in the chat template, and their lengths."""
    closing = "<|im_end|><|im_start|>assistant<|im_end|><|vision_start|>"
    rows = tokenizer([f"<|im_start|>user {prompt}{closing}" for prompt in prompts]).input_ids
    return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True), torch.tensor(list(map(len, rows)))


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


@dataclass(frozen=True)
class Prefix:
    """What a pass attends to besides itself: padded text, and then any stored frames."""

    kv: list[KV]  # one for each layer
    text_lengths: Tensor  # [batch]
    text_width: int

    def repeat(self, times: int) -> "Prefix":
        kv = [(k.repeat_interleave(times, 0), v.repeat_interleave(times, 0)) for k, v in self.kv]
        return Prefix(kv, self.text_lengths.repeat_interleave(times), self.text_width)

    def without(self, start: int, stop: int) -> "Prefix":
        """Forgets the tokens from `start` to `stop`, counted from the end of the text."""

        def cut(x: Tensor) -> Tensor:
            return torch.cat([x[:, :, : self.text_width + start], x[:, :, self.text_width + stop :]], 2)

        return replace(self, kv=[(cut(k), cut(v)) for k, v in self.kv])


@dataclass(frozen=True)
class Frames:
    """Some or all of the patches of a few frames. In a world, each frame starts with its action."""

    patches: Tensor  # [batch, frames, patches, patch]
    cells: Tensor  # [batch, frames, patches, 2]: each patch's row and column
    indexes: Tensor  # [batch, frames]: each frame's index in its video
    actions: Tensor | None = None  # [batch, frames, action]


def _fresh(x: Tensor) -> Tensor:
    """A compiled layer would be compiled again for each kind of view and each order of strides."""
    return x.clone(memory_format=torch.contiguous_format)


def _run_layers(
    model: Cosmos3OmniTransformer, prefix: Prefix, frames: Frames, time: Tensor | float, *, store: bool
) -> tuple[list[Tensor], list[KV]]:
    """The patches' hidden states after each layer, and the K/V. To `store`, the last layer computes only K/V."""
    with torch.autocast("cpu", enabled=False):
        x, cells = model.proj_in(frames.patches) + time, frames.cells
    has_value = torch.ones(x.shape[:3], dtype=torch.bool)
    if frames.actions is not None:
        actions = model.action_proj_in(frames.actions, torch.zeros(len(x))) + model.action_modality_embed
        x, cells = torch.cat([actions[:, :, None], x], 2), F.pad(cells, (0, 0, 1, 0))
        has_value = torch.cat([frames.indexes[..., None] > 0, has_value], 2)  # no action leads to frame 0

    start = prefix.text_lengths[:, None] + model.config.unified_3d_mrope_temporal_modality_margin
    axes = torch.broadcast_tensors((start + frames.indexes)[..., None], *cells.unbind(-1))
    rope = model.rotary_emb(torch.stack(axes).flatten(2), "cpu", torch.float32)
    x, has_value = x.flatten(1, 2), has_value.flatten(1)
    keys = torch.arange(prefix.kv[0][0].shape[2] + x.shape[1])
    padding = (keys >= prefix.text_lengths[:, None]) & (keys < prefix.text_width)
    bias = torch.where(padding, -torch.inf, 0)[:, None, None]

    states, kv = [], []
    for layer, past in zip(model.layers, prefix.kv, strict=True):
        if store and layer is model.layers[-1]:
            kv.append(_append(past, _media_kv(layer, _norm(layer.input_layernorm_moe_gen, x), rope), has_value))
            break
        x, grown = _media_layer(layer, _fresh(x), rope, (_fresh(past[0]), _fresh(past[1])), bias, has_value)
        states.append(x.unflatten(1, cells.shape[1:3])[:, :, -frames.patches.shape[2] :])
        kv.append(grown)
    return states, kv


def store_frame(model: Cosmos3OmniTransformer, prefix: Prefix, frame: Frames) -> tuple[Prefix, list[Tensor]]:
    """The prefix with one clean frame added, and the hidden states."""
    states, kv = _run_layers(model, prefix, frame, 0.0, store=True)
    return replace(prefix, kv=kv), states


def predict_velocity(
    model: Cosmos3OmniTransformer,
    prefix: Prefix,
    frames: Frames,
    timesteps: Tensor,  # [batch]
    noisy: Tensor,  # [batch, frames]
) -> tuple[Tensor, list[Tensor]]:
    """The velocity of each patch, and the hidden states."""
    with torch.autocast("cpu", enabled=False):
        time = model.time_embedder(model.time_proj(timesteps * model.config.timestep_scale))
    states, _ = _run_layers(model, prefix, frames, (time[:, None] * noisy[..., None])[:, :, None], store=False)
    with torch.autocast("cpu", enabled=False):
        return model.proj_out(_norm(model.norm_moe_gen, states[-1])), states
