"""How media tokens attend: to their own sample's cached text K/V, and to each other."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

import omni_kernels as kernels
from omni_models.cosmos3.inputs import Layers, Spans
from omni_models.decoder import Rope, join


class BranchRows(NamedTuple):
    texts: Spans  # where each sample's text lies in the K/V of the pass
    tokens: int  # of one sample
    control_weights: Sequence[float]

    def select(self, samples: Sequence[int]) -> "BranchRows":
        return self._replace(texts=tuple(self.texts[sample] for sample in samples))

    @property
    def row_length(self) -> int:
        """With control weights, a row is one control and the target."""
        return 2 * self.tokens // (len(self.control_weights) + 1) if self.control_weights else self.tokens


class MediaAttention:
    """The `Attend` of one pass, whose tokens are those of several branches in a row. They share one launch."""

    def __init__(
        self, text: Layers, branches: Sequence[BranchRows], fp8_products: bool = False, backend: str | None = None
    ) -> None:
        self.text, self.branches, self.fp8_products = text, branches, fp8_products
        self.backend = backend  # one of diffusers', in place of our kernel
        self.has_control_weights = any(branch.control_weights for branch in branches)
        self.rows = self._rows(branches)
        self._rows_by_branch = [self._rows([branch]) for branch in branches] if self.has_control_weights else []

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
        if self.has_control_weights:
            return quantized(self._attend_by_branch(index, q, k, v), fp8_scale)
        return self._attend(index, q, k, v, self.rows, fp8_scale)

    def _rows(self, branches: Sequence[BranchRows]) -> kernels.AttentionRows:
        lengths = [branch.row_length for branch in branches for _ in branch.texts]
        prefixes = [span for branch in branches for span in branch.texts]
        return kernels.AttentionRows(lengths, prefixes, self.text[0][0].device)

    def _attend(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, rows: kernels.AttentionRows, fp8_scale: Tensor | None = None
    ) -> Tensor:
        text_k, text_v = self.text[index]
        if self.backend is None:
            return kernels.attention(q, k, v, text_k, text_v, rows, False, fp8_scale)
        outputs = []
        for start, length, text_start, text_length in rows.spans:
            own, text = slice(start, start + length), slice(text_start, text_start + text_length)
            keys, values = torch.cat([text_k[text], k[own]]), torch.cat([text_v[text], v[own]])
            outputs.append(_attend_through_diffusers(q[own], keys, values, self.backend))
        return quantized(join(outputs), fp8_scale)

    def _attend_by_branch(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sizes = [branch.tokens * len(branch.texts) for branch in self.branches]
        parts = zip(self.branches, self._rows_by_branch, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
        outputs = []
        for branch, rows, own_q, own_k, own_v in parts:
            if branch.control_weights:
                outputs.append(self._attend_per_control(index, (own_q, own_k, own_v), rows, branch.control_weights))
            else:
                outputs.append(self._attend(index, own_q, own_k, own_v, rows))
        return join(outputs)

    def _attend_per_control(
        self, index: int, qkv: Sequence[Tensor], rows: kernels.AttentionRows, weights: Sequence[float]
    ) -> Tensor:
        """Each control attends with the target alone and keeps its own output. The target takes the weighted sum."""
        batch = len(rows.spans)
        segments = [x.unflatten(0, (batch, len(weights) + 1, -1)) for x in qkv]  # [batch, segment, tokens, heads, dim]
        out = torch.zeros_like(segments[0])
        for control, weight in enumerate(weights):
            q, k, v = (torch.stack([x[:, control], x[:, -1]], 1).flatten(0, 2) for x in segments)
            pair = self._attend(index, q, k, v, rows).unflatten(0, (batch, 2, -1))
            out[:, control] = pair[:, 0]
            out[:, -1].add_(pair[:, 1], alpha=weight)
        return out.flatten(0, 2)


def quantized(mixed: Tensor, fp8_scale: Tensor | None) -> Tensor:
    """For the routes whose last op cannot write FP8 itself."""
    return mixed if fp8_scale is None else kernels.to_fp8(mixed.flatten(1), fp8_scale).view(mixed.shape)


def if_approximate(backend: str | None) -> str | None:
    """The backend's name if it changes the result. SageAttention does, by quantizing queries and keys."""
    return backend.lower() if backend and "sage" in backend.lower() else None


def _attend_through_diffusers(q: Tensor, keys: Tensor, values: Tensor, backend: str) -> Tensor:
    """Not every backend knows grouped heads, so the heads that share K/V become extra queries."""
    grouped = q.unflatten(1, (keys.shape[1], -1)).transpose(1, 2)  # [tokens, group, kv_heads, head_dim]
    mixed = dispatch_attention_fn(grouped.flatten(0, 1)[None], keys[None], values[None], backend=backend)
    return mixed[0].unflatten(0, (len(q), -1)).transpose(1, 2).flatten(1, 2)


class StackInput(NamedTuple):
    """What the generation tower's layers take."""

    hidden_states: Tensor  # [tokens, width]: branch after branch, sample after sample, segment after segment
    rope: Rope
    attend: MediaAttention

    def per_sample(self, tokens: Tensor) -> Sequence[Tensor]:
        return tokens.split([branch.tokens for branch in self.attend.branches for _ in branch.texts])

    def select(self, samples: Sequence[Sequence[int]]) -> "StackInput":
        """The same for only some samples, given in rising order for each branch."""
        attend = self.attend
        pairs = list(zip(attend.branches, samples, strict=True))
        wanted = [sample in chosen for branch, chosen in pairs for sample in range(len(branch.texts))]
        if all(wanted):
            return self
        hidden_states, cos, sin = (
            join(list(compress(self.per_sample(x), wanted))) for x in (self.hidden_states, *self.rope)
        )
        branches = [branch.select(chosen) for branch, chosen in pairs if chosen]
        selected = MediaAttention(attend.text, branches, attend.fp8_products, attend.backend)
        return StackInput(hidden_states, Rope(cos, sin), selected)
