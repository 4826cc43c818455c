"""How media tokens attend: to their own sample's cached text K/V, and to each other."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.cosmos3.inputs import Layers, Spans
from omni_models.layers.attend import Attend, PrefixAttention, quantized
from omni_models.layers.tensors import join


class BranchRows(NamedTuple):
    """One branch's part of a batch. Each of its samples is a row."""

    texts: Spans  # where each sample's text lies in the K/V of the batch
    tokens: int  # of one sample
    control_weights: Sequence[float]
    skipped_layers: frozenset[int] = frozenset()

    def select(self, is_wanted: Sequence[bool]) -> "BranchRows":
        return self._replace(texts=tuple(compress(self.texts, is_wanted)))

    def shifted(self, offset: int) -> "BranchRows":
        """The same rows, after `offset` tokens were put before their text K/V."""
        return self._replace(texts=tuple((offset + start, length) for start, length in self.texts))

    @property
    def row_length(self) -> int:
        """With control weights, a row is one control and the target."""
        if not self.control_weights:
            return self.tokens
        segments = len(self.control_weights) + 1
        return 2 * self.tokens // segments


def attention_rows(branches: Sequence[BranchRows], device: torch.device) -> kernels.AttentionRows:
    lengths = [branch.row_length for branch in branches for _ in branch.texts]
    prefixes = [span for branch in branches for span in branch.texts]
    return kernels.AttentionRows(lengths, prefixes, device)


def media_attends(text: Layers, branches: Sequence[BranchRows], backend: str | None) -> list[Attend]:
    """An `Attend` for each layer. Without control weights, all branches share one kernel launch."""
    device = text[0][0].device
    if not any(branch.control_weights for branch in branches):
        rows = attention_rows(branches, device)
        return [PrefixAttention(k, v, rows, backend=backend) for k, v in text]
    rows_by_branch = [attention_rows([branch], device) for branch in branches]
    return [
        _WeightedControls(branches, [PrefixAttention(k, v, rows, backend=backend) for rows in rows_by_branch])
        for k, v in text
    ]


class _WeightedControls(NamedTuple):
    """Attends branch by branch, and within a branch that has control weights, control by control."""

    branches: Sequence[BranchRows]
    attends: Sequence[PrefixAttention]  # one for each branch

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None) -> Tensor:
        sizes = [branch.tokens * len(branch.texts) for branch in self.branches]
        qkv_by_branch = zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
        outputs = []
        for branch, attend, qkv in zip(self.branches, self.attends, qkv_by_branch, strict=True):
            if branch.control_weights:
                outputs.append(_attend_per_control(attend, qkv, branch.control_weights))
            else:
                outputs.append(attend(*qkv, None))
        return quantized(join(outputs), fp8_scale)


def _attend_per_control(attend: PrefixAttention, qkv: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Each control attends with the target alone and keeps its own output. The target takes the weighted sum."""
    batch = len(attend.rows.spans)
    segments = [x.unflatten(0, (batch, len(weights) + 1, -1)) for x in qkv]  # [batch, segment, tokens, heads, dim]
    out = torch.zeros_like(segments[0])
    for control, weight in enumerate(weights):
        q, k, v = (torch.stack([x[:, control], x[:, -1]], 1).flatten(0, 2) for x in segments)
        pair = attend(q, k, v, None).unflatten(0, (batch, 2, -1))
        out[:, control] = pair[:, 0]
        out[:, -1].add_(pair[:, 1], alpha=weight)
    return out.flatten(0, 2)


def if_approximate(backend: str | None) -> str | None:
    """The backend's name if it changes the result. SageAttention does, by quantizing queries and keys."""
    if backend is None or "sage" not in backend.lower():
        return None
    return backend.lower()
