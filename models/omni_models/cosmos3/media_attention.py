"""How media tokens attend: to their own sample's cached text K/V, and to each other."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.cosmos3.inputs import Layers
from omni_models.decoder import Rope, join


class BranchRows(NamedTuple):
    text: Layers
    rows: kernels.AttentionRows  # one for each sample
    tokens: int  # of one sample
    control_weights: Sequence[float]

    def select(self, samples: Sequence[int]) -> "BranchRows":
        return self._replace(rows=self.rows.select(samples))


class MediaAttention:
    """The `Attend` of one pass, whose tokens are those of several branches in a row."""

    def __init__(self, branches: Sequence[BranchRows], fp8_products: bool = False) -> None:
        self.branches, self.fp8_products = branches, fp8_products
        self.sizes = [branch.tokens * len(branch.rows.spans) for branch in branches]

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for (text, rows, _, weights), *qkv in zip(
            self.branches, *(x.split(self.sizes) for x in (q, k, v)), strict=True
        ):
            rest = (*text[index], rows, False)
            outputs.append(
                _attend_per_control(qkv, rest, weights, len(rows.spans)) if weights else kernels.attention(*qkv, *rest)
            )
        return join(outputs)


class StackInput(NamedTuple):
    """What the generation tower's layers take."""

    hidden_states: Tensor  # [tokens, width]: branch after branch, sample after sample, segment after segment
    rope: Rope
    attend: MediaAttention

    def per_sample(self, tokens: Tensor) -> Sequence[Tensor]:
        return tokens.split([branch.tokens for branch in self.attend.branches for _ in branch.rows.spans])

    def select(self, samples: Sequence[Sequence[int]]) -> "StackInput":
        """The same for only some samples, given in rising order for each branch."""
        pairs = list(zip(self.attend.branches, samples, strict=True))
        wanted = [sample in chosen for branch, chosen in pairs for sample in range(len(branch.rows.spans))]
        if all(wanted):
            return self
        hidden_states, cos, sin = (
            join(list(compress(self.per_sample(x), wanted))) for x in (self.hidden_states, *self.rope)
        )
        attend = MediaAttention([branch.select(chosen) for branch, chosen in pairs if chosen], self.attend.fp8_products)
        return StackInput(hidden_states, Rope(cos, sin), attend)


def run_layers(layers: Iterable[nn.Module], inputs: StackInput) -> Tensor:
    hidden_states = inputs.hidden_states
    for layer in layers:
        hidden_states = layer(hidden_states, inputs.rope, inputs.attend)
    return hidden_states


def _attend_per_control(qkv: Sequence[Tensor], rest: tuple, weights: Sequence[float], batch: int) -> Tensor:
    """Each control attends with the target alone and keeps its own output. The target takes the weighted sum."""
    segments = [x.unflatten(0, (batch, len(weights) + 1, -1)) for x in qkv]  # [batch, segment, tokens, heads, head_dim]
    out = torch.zeros_like(segments[0])
    for control, weight in enumerate(weights):
        q, k, v = (torch.stack([x[:, control], x[:, -1]], 1).flatten(0, 2) for x in segments)
        pair = kernels.attention(q, k, v, *rest).unflatten(0, (batch, 2, -1))
        out[:, control] = pair[:, 0]
        out[:, -1].add_(pair[:, 1], alpha=weight)
    return out.flatten(0, 2)
