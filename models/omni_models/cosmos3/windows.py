"""How a causal checkpoint's tokens attend: to their text and a window of earlier frames, which all lie in pages.

Keys are stored after RoPE and every query sees its whole window, so the order of the pages is free. The text's go last,
where a row's length cuts off the unused end of its last page. So the text engine's paged kernels serve as they are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.attend import Attend, PagedAttention
from omni_models.layers.attention import KV
from omni_models.layers.decoder import run_layers
from omni_models.layers.rope import Rope


class WindowRow(NamedTuple):
    """Tokens that see each other. They are a noisy chunk, or one clean frame."""

    past: Sequence[int]  # the pages of the frames that they see
    own: Sequence[int]  # the pages that they fill with their own K/V


@dataclass(frozen=True)
class Window:
    """The pages of one branch. Each layer stores K/V before it attends, so a row may see the rows before it."""

    pool: list[Tensor]  # for each layer, [2, pages, tokens of a frame, kv_heads, head_dim]
    text_pages: Sequence[int]
    text_length: int
    rows: Sequence[WindowRow]
    is_clean: bool  # Then only its K/V is wanted.
    null_tokens: int = 0  # The first frame starts with this many null actions, whose V is zero.

    @property
    def page_size(self) -> int:
        return self.pool[0].shape[2]

    def paged_rows(self) -> list[kernels.PagedRow]:
        rows = []
        for past, own in self.rows:
            first, length = len(past) * self.page_size, len(own) * self.page_size
            context = first + length + self.text_length
            rows.append(kernels.PagedRow(first, length, context, [*past, *own, *self.text_pages], block=context))
        return rows


class _NullActions(NamedTuple):
    paged: PagedAttention
    is_null: Tensor  # [tokens, 1, 1]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None) -> Tensor:
        return self.paged(q, k, v.masked_fill(self.is_null, 0), fp8_scale)

    def store(self, kv: KV) -> None:
        k, v = kv
        self.paged.store((k, v.masked_fill(self.is_null, 0)))


def paged_rows(windows: Sequence[Window]) -> kernels.PagedRows:
    rows = [row for window in windows for row in window.paged_rows()]
    return kernels.PagedRows(rows, windows[0].page_size, windows[0].pool[0].device)


def window_attends(
    windows: Sequence[Window], rows: kernels.PagedRows | kernels.FixedRows, slots: Tensor
) -> list[Attend]:
    """An `Attend` for each layer. The windows share one pool, in which `slots` are the places of their own tokens."""
    pool, page_size = windows[0].pool, windows[0].page_size
    own_pages, own_offsets = slots // page_size, slots % page_size
    attends = [PagedAttention(pages, rows, own_pages, own_offsets) for pages in pool]
    if not any(window.null_tokens for window in windows):
        return list(attends)

    is_null = slots.new_zeros(len(slots), 1, 1, dtype=torch.bool)
    sizes = [page_size * sum(len(row.own) for row in window.rows) for window in windows]
    for window, own in zip(windows, is_null.split(sizes), strict=True):
        own[: window.null_tokens].fill_(True)
    return [_NullActions(attend, is_null) for attend in attends]


def store_clean(layers: Iterable[nn.Module], hidden_states: Tensor, rope: Rope, attends: list[Any]) -> Tensor:
    """Fills the pages. The last layer computes only K and V, so the result is that layer's input."""
    coming = iter(layers)
    earlier: Iterable[nn.Module] = islice(coming, len(attends) - 1)
    if isinstance(layers, nn.ModuleList):  # A CPU runs a list of layers as one op.
        earlier = nn.ModuleList(earlier)
    if len(attends) > 1:
        hidden_states = run_layers(earlier, hidden_states, rope, attends[:-1])
    return next(coming)(hidden_states, rope, attends[-1], keep_kv=attends[-1].store)
