"""The text tower's one pass over new texts, for their K/V."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.cosmos3 import positions
from omni_models.cosmos3.inputs import Layers, Text, length_of
from omni_models.decoder import KV, Residual

if TYPE_CHECKING:
    from omni_models.cosmos3.transformer import Cosmos3VFMTransformer


def read_texts(
    model: "Cosmos3VFMTransformer", texts: dict[Text, Layers | None], device: torch.device
) -> dict[Text, Layers]:
    """Each from where its known start ends, and alone, so that no other text of the call changes its bits."""
    if not all(min(text) >= 0 and max(text) < model.spec.vocab_size for text in texts):
        raise ValueError(f"`text_ids` must lie below the vocabulary's {model.spec.vocab_size}. Is the tokenizer right?")
    # A streamed layer is brought in once for all texts. An offload's hooks expect one text's layers in a row.
    groups = [texts] if model.text_source else [{text: start} for text, start in texts.items()]
    return {text: layers for group in groups for text, layers in _read_by_layer(model, group, device).items()}


def _read_by_layer(
    model: "Cosmos3VFMTransformer", texts: dict[Text, Layers | None], device: torch.device
) -> dict[Text, Layers]:
    tails = [_Tail(start, len(text), device) for text, start in texts.items()]
    hidden_states = _embed(model, [text[tail.first :] for text, tail in zip(texts, tails, strict=True)], device)
    ropes = [positions.text_rope(model.spec, tail.first, tail.end, device) for tail in tails]
    residuals = [Residual(embedded) for embedded in hidden_states]
    source = model.text_source
    for layer in source.stream(model.text_layers, device) if source else model.text_layers:
        residuals = list(map(layer, residuals, ropes, tails, (tail.keep for tail in tails)))
        del layer  # before another one comes in
    return {text: tuple(tail.layers) for text, tail in zip(texts, tails, strict=True)}


def _embed(model: "Cosmos3VFMTransformer", texts: list[Text], device: torch.device) -> list[Tensor]:
    if model.text_source is None:
        return [model.embed_tokens(send(torch.tensor(text), device)) for text in texts]
    (table,) = model.text_source.mapped("embed_tokens", model.embed_tokens).values()  # only these rows are read
    return [table[list(text)].to(device, model.dtype) for text in texts]


class _Tail:
    """The `Attend` for the part of a text that has no K/V yet. It gathers the K/V of the whole."""

    def __init__(self, start: Layers | None, end: int, device: torch.device) -> None:
        self.start, self.first, self.end = start, length_of(start), end
        self.rows = kernels.AttentionRows([end - self.first], [(0, self.first)], device)
        self.layers: list[KV] = []

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.start is None:
            return kernels.attention(q, k, v, None, None, self.rows, True)
        exported_k, start_v, *own_k = self.start[index]
        return kernels.attention(q, k, v, own_k[0] if own_k else exported_k, start_v, self.rows, True)

    def keep(self, kv: KV) -> None:
        self.layers.append(
            tuple(map(torch.cat, zip(self.start[len(self.layers)], kv, strict=True))) if self.start else kv
        )
