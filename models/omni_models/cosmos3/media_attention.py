"""How media tokens attend: to their own sample's cached text K/V, and to each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.cosmos3.inputs import MediaTables, TextKV


class MediaAttention:
    """The `Attend` of one pass, whose tokens are those of several branches in a row."""

    def __init__(
        self, caches: Sequence[tuple[TextKV, MediaTables]], control_weights: Sequence[Sequence[float]]
    ) -> None:
        self.branches = [(*cache, weights) for cache, weights in zip(caches, control_weights, strict=True)]
        self.sizes = [len(tables.rope.cos) for _, tables in caches]

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        outputs = []
        for (text, tables, weights), *qkv in zip(self.branches, *(x.split(self.sizes) for x in (q, k, v)), strict=True):
            rest = (*text.layers[index], tables.rows, False)
            outputs.append(
                _attend_per_control(qkv, rest, weights, len(text.spans)) if weights else kernels.attention(*qkv, *rest)
            )
        return join(outputs)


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


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` without the copy for a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
