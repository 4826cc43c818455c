"""Ragged attention: each row's tokens attend to a stored prefix of its own length, and to each other."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import op
from omni_kernels.precision import is_faster_in_float32
from omni_kernels.quantization import quantized_if_asked
from omni_kernels.transfer import send

DENSE_MIN_TOKENS = 1024  # A row this long fills a GPU alone, so a dense backend attends to the row's own keys.
CHECKED_ATTENTION_TOKENS = DENSE_MIN_TOKENS + 128
_PADDED_MAX_KEYS = 256  # Up to this many keys, padding the rows into one batch is faster than a loop over them.


class AttentionRows:
    """Where each row's tokens and prefix lie, on the host and on the device. Built once, used by every layer.

    `prefixes` holds a (start, length) in the prefix K/V per row. Rows may share a prefix.
    """

    def __init__(
        self, lengths: Sequence[int], prefixes: Sequence[tuple[int, int]] | None, device: torch.device
    ) -> None:
        starts = [0, *accumulate(lengths)][:-1]
        prefixes = prefixes or [(0, 0)] * len(lengths)
        rows = zip(starts, lengths, prefixes, strict=True)
        # For each row: (start, length, prefix_start, prefix_length).
        self.spans = [(start, length, *prefix) for start, length, prefix in rows]
        self.host_table = torch.tensor(self.spans, dtype=torch.int32, device="cpu")
        self.table = send(self.host_table, device)

    @classmethod
    def of_tables(cls, table: Tensor, host_table: Tensor) -> Self:
        rows = cls.__new__(cls)
        rows.table = table
        rows.host_table = host_table
        rows.spans = [tuple(span) for span in host_table.tolist()]
        return rows

    @cached_property
    def longest(self) -> int:
        return max(span[1] for span in self.spans)

    @property
    def variant(self) -> str:
        """The code path that these rows take. Each one gets its own check at first use."""
        return "dense" if self.longest >= DENSE_MIN_TOKENS else "ragged"

    @property
    def eager(self) -> bool:
        """True if attention slices by host-side lengths, which a CUDA graph would freeze. False if it reads `table`."""
        if self.variant == "dense":
            return True
        return not self.table.is_cpu and attention.backend(self.table.device) == "torch"

    @cached_property
    def padded_prefixes(self) -> tuple[Tensor, Tensor] | None:
        """For many short rows of equal length, what it takes to attend in one padded batch. Otherwise None.

        Returns the indices of the padded prefixes, [rows * widest], and the mask of real keys, [rows, 1, 1, keys].
        """
        widest = max(span[3] for span in self.spans)
        padded_keys = widest + self.longest
        if len(self.spans) < 4 or padded_keys > _PADDED_MAX_KEYS:
            return None
        if any(span[1] != self.longest for span in self.spans):
            return None
        prefix_starts = self.table[:, 2:3]
        prefix_lengths = self.table[:, 3:]
        columns = torch.arange(padded_keys, device=self.table.device)
        real = (columns < prefix_lengths) | (columns >= widest)
        index = (prefix_starts + columns) * real  # Padding points at key 0, and the mask hides it.
        return index[:, :widest].flatten(), real[:, None, None]


def _two_short_rows(args: tuple) -> tuple:
    """The longest row and the last one, cut to lengths that still take the same code path."""
    q, k, v, prefix_k, prefix_v, rows, *rest = args
    if len(q) <= CHECKED_ATTENTION_TOKENS:
        return args
    spans = [max(rows.spans, key=lambda span: span[1]), rows.spans[-1]]
    lengths = [min(spans[0][1], DENSE_MIN_TOKENS), min(spans[1][1], CHECKED_ATTENTION_TOKENS - DENSE_MIN_TOKENS)]
    short = AttentionRows(lengths, [span[2:] for span in spans], q.device)
    return *(x[: sum(lengths)] for x in (q, k, v)), prefix_k, prefix_v, short, *rest


@op(native=True, sample=_two_short_rows)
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
        index, real = rows.padded_prefixes
        out = _attend_padded(q, (prefix_k, k), (prefix_v, v), index, real)
        return quantized_if_asked(out, fp8_scale)

    attend = _attend_causally if causal else _attend_fully
    out = q.new_empty(q.shape)
    for start, length, prefix_start, prefix_length in rows.spans:
        own = slice(start, start + length)
        stored = slice(prefix_start, prefix_start + prefix_length)
        keys, values = k[own].transpose(0, 1), v[own].transpose(0, 1)  # [kv_heads, keys, head_dim]
        if prefix_k is not None and prefix_v is not None:
            keys = torch.cat([prefix_k[stored].transpose(0, 1), keys], 1)
            values = torch.cat([prefix_v[stored].transpose(0, 1), values], 1)
        attend(q[own], keys, values, out[own])
    return quantized_if_asked(out, fp8_scale)


def sdpa(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor | None, **options: Any) -> Tensor:
    if is_faster_in_float32(q):
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(q, k, v, *mask, **options)  # type: ignore[arg-type]


def _attend_fully(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    # Query heads that share a K/V head are folded into the token axis. That gives larger matmuls, and works with every
    # SDPA backend.
    grouped = q.unflatten(1, (len(keys), -1)).transpose(0, 1)  # [kv_heads, tokens, group, head_dim]
    mixed = sdpa(grouped.flatten(1, 2)[None], keys[None], values[None])[0]
    grouped_out = out.unflatten(1, (len(keys), -1)).transpose(0, 1)
    grouped_out.copy_(mixed.unflatten(1, grouped.shape[1:3]))


def _attend_padded(
    q: Tensor, k: tuple[Tensor, Tensor], v: tuple[Tensor, Tensor], index: Tensor, real: Tensor
) -> Tensor:
    """Attends for all rows in one batch. `k` and `v` are each a pair of the prefix and the rows' own tokens."""
    by_row = (len(real), -1)

    def with_prefix(prefix: Tensor, own: Tensor) -> Tensor:
        padded_prefix = prefix.index_select(0, index).unflatten(0, by_row)
        joined = torch.cat([padded_prefix, own.unflatten(0, by_row)], 1)
        return joined.transpose(1, 2)  # [rows, kv_heads, keys, head_dim]

    keys = with_prefix(*k)
    values = with_prefix(*v)
    queries = q.unflatten(0, by_row).transpose(1, 2)  # [rows, heads, tokens, head_dim]
    mixed = sdpa(queries, keys, values, real, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(0, 1).to(q.dtype)


def _attend_causally(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
    earlier = keys.shape[1] - len(q)
    visible = None
    if earlier:  # `is_causal` aligns its triangle with the first key, so a prefix needs an explicit mask.
        visible = q.new_ones(len(q), keys.shape[1], dtype=torch.bool).tril(earlier)
    mixed = sdpa(q.transpose(0, 1)[None], keys[None], values[None], visible, is_causal=not earlier, enable_gqa=True)
    out.copy_(mixed[0].transpose(0, 1))
