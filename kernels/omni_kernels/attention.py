"""Ragged attention: each row's tokens attend to a stored prefix of its own length, and to each other."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import Op
from omni_kernels.fp8 import quantized_if_asked
from omni_kernels.precision import is_faster_in_float32

DENSE_MIN_TOKENS = 1024  # From here on a row fills a GPU alone, and a dense backend takes its own keys.
_PADDED_MAX_KEYS = 256  # up to here a loop over rows costs more than padding them does


class AttentionRows:
    """Where each row's tokens and prefix lie, on the host and on the device. Built once, used by every layer.

    `prefixes` holds a (start, length) in the prefix K/V per row. Rows may share a prefix.
    """

    def __init__(
        self, lengths: Sequence[int], prefixes: Sequence[tuple[int, int]] | None, device: torch.device
    ) -> None:
        starts = [0, *accumulate(lengths)][:-1]
        rows = zip(starts, lengths, prefixes or [(0, 0)] * len(lengths), strict=True)
        self.spans = [(start, length, *prefix) for start, length, prefix in rows]
        self.host_table = torch.tensor(self.spans, dtype=torch.int32, device="cpu")
        self.table = self.host_table.to(device, non_blocking=True)

    @classmethod
    def of_tables(cls, table: Tensor, host_table: Tensor) -> Self:
        rows = cls.__new__(cls)
        rows.table, rows.host_table, rows.spans = table, host_table, list(map(tuple, host_table.tolist()))
        return rows

    @cached_property
    def longest(self) -> int:
        return max(span[1] for span in self.spans)

    @property
    def variant(self) -> str:
        """Each route gets its own check."""
        return "dense" if self.longest >= DENSE_MIN_TOKENS else "ragged"

    @property
    def eager(self) -> bool:
        """Whether attention slices by the host's numbers, which a CUDA graph would freeze, or reads `table`."""
        return self.variant == "dense" or (not self.table.is_cpu and attention.backend(self.table.device) == "torch")

    @cached_property
    def padded_prefixes(self) -> tuple[Tensor, Tensor] | None:
        """For many small rows of one length: where each row's prefix lies, padded, and which of its keys are real."""
        widest = max(span[3] for span in self.spans)
        if (
            len(self.spans) < 4
            or widest + self.longest > _PADDED_MAX_KEYS
            or any(s[1] != self.longest for s in self.spans)
        ):
            return None
        places = torch.arange(widest + self.longest, device=self.table.device)
        real = (places < self.table[:, 3:]) | (places >= widest)
        return ((self.table[:, 2:3] + places) * real)[:, :widest].flatten(), real[:, None, None]

    def select(self, rows: Sequence[int]) -> "AttentionRows":
        """These rows alone, in rising order, with their tokens packed anew and their prefixes where they were."""
        if len(rows) == len(self.spans):
            return self
        spans = [self.spans[row] for row in rows]
        return AttentionRows([span[1] for span in spans], [span[2:] for span in spans], self.table.device)


@Op
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    rows: AttentionRows,
    causal: bool,
    fp8_scale: Tensor | None = None,
) -> Tensor:
    """q: [tokens, heads, head_dim]; k, v: [tokens, kv_heads, head_dim]; the prefix likewise, and it is only read.

    With `causal`, a token sees all of its prefix but only the row's tokens up to itself. With `fp8_scale` the result
    is FP8.
    """
    if not causal and prefix_k is not None and prefix_v is not None and rows.padded_prefixes:
        return quantized_if_asked(_attend_padded(q, (prefix_k, k), (prefix_v, v), *rows.padded_prefixes), fp8_scale)
    out = q.new_empty(q.shape)
    for start, length, prefix_start, prefix_length in rows.spans:
        own, stored = slice(start, start + length), slice(prefix_start, prefix_start + prefix_length)
        keys, values = k[own].transpose(0, 1), v[own].transpose(0, 1)  # [kv_heads, keys, head_dim]
        if prefix_k is not None and prefix_v is not None:
            keys = torch.cat([prefix_k[stored].transpose(0, 1), keys], 1)
            values = torch.cat([prefix_v[stored].transpose(0, 1), values], 1)
        (_attend_causally if causal else _attend_fully)(q[own], keys, values, out[own])
    return quantized_if_asked(out, fp8_scale)


def sdpa(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor | None, **options: Any) -> Tensor:
    if is_faster_in_float32(q):
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(q, k, v, *mask, **options)  # type: ignore[arg-type]


def _attend_fully(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    # The heads that share K/V become extra queries: larger products, and every backend of torch's accepts it.
    grouped = q.unflatten(1, (len(keys), -1)).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
    mixed = sdpa(grouped.flatten(1, 2)[None], keys[None], values[None])[0]
    out.unflatten(1, (len(keys), -1)).transpose(0, 1).copy_(mixed.unflatten(1, (len(q), -1)))


def _attend_padded(
    q: Tensor, k: tuple[Tensor, Tensor], v: tuple[Tensor, Tensor], index: Tensor, real: Tensor
) -> Tensor:
    by_row = (len(real), -1)
    keys, values = (
        torch.cat([prefix.index_select(0, index).unflatten(0, by_row), own.unflatten(0, by_row)], 1).transpose(1, 2)
        for prefix, own in (k, v)
    )
    mixed = sdpa(q.unflatten(0, by_row).transpose(1, 2), keys, values, real, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(0, 1).to(q.dtype)


def _attend_causally(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    earlier = keys.shape[1] - len(q)
    visible = q.new_ones(len(q), keys.shape[1], dtype=torch.bool).tril(earlier) if earlier else None
    mixed = sdpa(q.transpose(0, 1)[None], keys[None], values[None], visible, is_causal=not earlier, enable_gqa=True)
    out.copy_(mixed[0].transpose(0, 1))
