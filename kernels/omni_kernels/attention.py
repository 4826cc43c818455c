"""Ragged attention: each row's tokens attend to a stored prefix of its own length, and to each other."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import Op

DENSE_MIN_TOKENS = 1024  # from here on a row fills a GPU alone, and torch's cuDNN or FlashAttention takes it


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
        self.table = torch.tensor(self.spans, dtype=torch.int32, device=device)
        self.longest = max(lengths)
        self.variant = "dense" if self.longest >= DENSE_MIN_TOKENS else "ragged"  # each route gets its own check

    def select(self, rows: Sequence[int]) -> "AttentionRows":
        """These rows alone, in rising order, with their tokens packed anew and their prefixes where they were."""
        if len(rows) == len(self.spans):
            return self
        spans = [self.spans[row] for row in rows]
        return AttentionRows([span[1] for span in spans], [span[2:] for span in spans], self.table.device)


@Op
def attention(
    q: Tensor, k: Tensor, v: Tensor, prefix_k: Tensor | None, prefix_v: Tensor | None, rows: AttentionRows, causal: bool
) -> Tensor:
    """q: [tokens, heads, head_dim]; k, v: [tokens, kv_heads, head_dim]; the prefix likewise, and it is only read.

    With `causal`, a token sees all of its prefix but only the row's tokens up to itself.
    """
    out = q.new_empty(q.shape)
    for start, length, prefix_start, prefix_length in rows.spans:
        own, stored = slice(start, start + length), slice(prefix_start, prefix_start + prefix_length)
        keys, values = k[own].transpose(0, 1), v[own].transpose(0, 1)  # [kv_heads, keys, head_dim]
        if prefix_k is not None and prefix_v is not None:
            keys = torch.cat([prefix_k[stored].transpose(0, 1), keys], 1)
            values = torch.cat([prefix_v[stored].transpose(0, 1), values], 1)
        (_attend_causally if causal else _attend_fully)(q[own], keys, values, out[own])
    return out


def _attend_fully(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    # The heads that share K/V become extra queries: larger products, and every backend of torch's accepts it.
    grouped = q.unflatten(1, (len(keys), -1)).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
    mixed = F.scaled_dot_product_attention(grouped.flatten(1, 2)[None], keys[None], values[None])[0]
    out.unflatten(1, (len(keys), -1)).transpose(0, 1).copy_(mixed.unflatten(1, (len(q), -1)))


def _attend_causally(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    earlier = keys.shape[1] - len(q)
    visible = q.new_ones(len(q), keys.shape[1], dtype=torch.bool).tril(earlier) if earlier else None
    mixed = F.scaled_dot_product_attention(
        q.transpose(0, 1)[None], keys[None], values[None], visible, is_causal=not earlier, enable_gqa=True
    )
    out.copy_(mixed[0].transpose(0, 1))
