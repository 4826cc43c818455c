"""Runs the text tower over new texts, to get their K/V."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.cosmos3 import positions
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.inputs import Layers, Text, length_of
from omni_models.layers.attend import PrefixAttention
from omni_models.layers.attention import KV
from omni_models.layers.norms import Residual
from omni_models.runtime.streaming import WeightStream, is_streamed

Prefixes = dict[Text, Layers | None]  # for each text, the K/V of as much of its start as is cached


@dataclass(frozen=True)
class TextTower:
    config: Cosmos3Config
    embed_tokens: nn.Embedding
    layers: nn.ModuleList
    stream: WeightStream | None  # With `low_memory` the modules are empty, and this reads their weights.

    def prefill(self, texts: Prefixes, device: torch.device) -> dict[Text, Layers]:
        """Prefills each text after its cached prefix. Texts are not batched, so no result depends on another text."""
        vocabulary = self.config.vocab_size
        if any(min(text) < 0 or max(text) >= vocabulary for text in texts):
            raise ValueError(f"`text_ids` must lie below the vocabulary's {vocabulary}. Is the tokenizer right?")
        if self.stream is not None:  # Each layer is read once, and serves all texts.
            return self._layer_by_layer(texts, device)
        computed: dict[Text, Layers] = {}
        for text, prefix in texts.items():  # An offload's hooks expect one text's layers in a row.
            computed |= self._layer_by_layer({text: prefix}, device)
        return computed

    def _layer_by_layer(self, texts: Prefixes, device: torch.device) -> dict[Text, Layers]:
        prefills = {}
        for text, prefix in texts.items():
            embedded = self._embed(text[length_of(prefix) :], device)
            prefills[text] = _Prefill(self.config, prefix, embedded)
        layers: Iterable[nn.Module] = self.layers
        if self.stream is not None:
            layers = self.stream.layers("text_layers", self.layers, device, range(len(self.layers)))
        for layer in layers:
            for prefill in prefills.values():
                prefill.run(layer)
            del layer  # A streamed layer is freed before the next one is read.
        return {text: tuple(prefill.kv) for text, prefill in prefills.items()}

    def _embed(self, ids: Text, device: torch.device) -> Tensor:
        if self.stream is None or not is_streamed(self.embed_tokens):
            return self.embed_tokens(send(torch.tensor(ids), device))
        (table,) = self.stream.mapped("embed_tokens", self.embed_tokens).values()
        return table[list(ids)].to(device, self.embed_tokens.weight.dtype)  # Only these rows leave the memory map.


class _Prefill:
    """One text on its way through the layers. It collects the K/V of the whole text, with its prefix."""

    def __init__(self, config: Cosmos3Config, prefix: Layers | None, embedded: Tensor) -> None:
        cached, new = length_of(prefix), len(embedded)
        self.prefix = prefix
        self.hidden_states = Residual(embedded)
        self.rope = positions.text_rope(config, cached, cached + new, embedded.device)
        self.rows = kernels.AttentionRows([new], [(0, cached)], embedded.device)
        self.kv: list[KV] = []

    def run(self, layer: nn.Module) -> None:
        prefix_k = prefix_v = None
        if self.prefix is not None:
            prefix_k, prefix_v, *own_keys = self.prefix[len(self.kv)]
            if own_keys:  # On Edge, text attends to other keys than media does.
                (prefix_k,) = own_keys
        attend = PrefixAttention(prefix_k, prefix_v, self.rows, causal=True)
        self.hidden_states = layer(self.hidden_states, self.rope, attend, keep_kv=self._keep)

    def _keep(self, new: KV) -> None:
        if self.prefix is not None:
            cached = self.prefix[len(self.kv)]
            new = tuple(torch.cat(pair) for pair in zip(cached, new, strict=True))
        self.kv.append(new)
