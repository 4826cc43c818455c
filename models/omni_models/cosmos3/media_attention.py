"""How media tokens attend: to their own sample's cached text K/V, and to each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.cosmos3.inputs import MediaTables, TextKV


class MediaAttention:
    """The `Attend` of one pass, whose tokens are those of several branches in a row."""

    def __init__(self, branches: Sequence[tuple[TextKV, MediaTables]]) -> None:
        self.branches = branches
        self.sizes = [len(tables.rope.cos) for _, tables in branches]

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = zip(self.branches, q.split(self.sizes), k.split(self.sizes), v.split(self.sizes), strict=True)
        return join(
            [kernels.attention(q, k, v, *text.layers[index], tables.rows, False) for (text, tables), q, k, v in parts]
        )


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` without the copy for a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
