"""Attention over K/V in pages. A pass stores its own K/V first, so this serves prefill, decode and diffusion."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.attention import attend_fully, sdpa
from omni_kernels.dispatch import Op


class PagedRow(NamedTuple):
    """A run of queries. Position i sees position j < `context` if j // block <= i // block, so 1 is causal."""

    first: int  # the first query's position
    length: int
    context: int
    pages: Sequence[int]
    block: int = 1


class PagedRows:
    """The rows of one pass. Built once, used by every layer."""

    def __init__(self, rows: Sequence[PagedRow], page_size: int, device: torch.device) -> None:
        self.rows, self.page_size, self.device = rows, page_size, device
        self.starts = [0, *accumulate(row.length for row in rows)]
        self.longest = max(row.length for row in rows)
        self.variant = self.longest == 1  # decoding has a kernel of its own size

    @cached_property
    def slots(self) -> Tensor:
        """Where each query's own K/V goes, counted in tokens from the start of the pool."""
        size = self.page_size
        positions = ((row.pages, at) for row in self.rows for at in range(row.first, row.first + row.length))
        return torch.tensor([pages[at // size] * size + at % size for pages, at in positions], device=self.device)

    @cached_property
    def table(self) -> Tensor:
        """[rows, 5 + pages]: start, length, first, context and block, then the pages."""
        width = max(len(row.pages) for row in self.rows)
        table = [
            [start, row.length, row.first, row.context, row.block, *row.pages, *[0] * (width - len(row.pages))]
            for start, row in zip(self.starts, self.rows, strict=False)
        ]
        return torch.tensor(table, dtype=torch.int32, device=self.device)

    @cached_property
    def plans(self) -> list[tuple[slice, slice | Tensor, int, Tensor | bool]]:
        """For torch: each row's queries, its pages (a slice if they are in a run), its context and its mask."""
        plans = []
        for start, row in zip(self.starts, self.rows, strict=False):
            pages = list(row.pages[: -(-row.context // self.page_size)])
            run = range(pages[0], pages[0] + len(pages))
            where = slice(run.start, run.stop) if pages == list(run) else torch.tensor(pages, device=self.device)
            plans.append((slice(start, start + row.length), where, row.context, self._mask(row)))
        return plans

    def _mask(self, row: PagedRow) -> Tensor | bool:
        """False if every query sees every key, and True for the plain triangle, which needs no tensor."""
        if row.first // row.block >= (row.context - 1) // row.block:
            return False
        if (row.first, row.length, row.block) == (0, row.context, 1):
            return True
        blocks = torch.arange(row.context, device=self.device) // row.block
        return blocks <= blocks[row.first : row.first + row.length, None]


@Op
def paged_attention(q: Tensor, k_pages: Tensor, v_pages: Tensor, rows: PagedRows) -> Tensor:
    """q: [tokens, heads, head_dim]; the pages: [pages, page_size, kv_heads, head_dim]. Unused slots may hold NaN."""
    out = q.new_empty(q.shape)
    for own, where, context, mask in rows.plans:
        keys, values = (
            (pages[where] if isinstance(where, slice) else pages.index_select(0, where))
            .flatten(0, 1)[:context]
            .transpose(0, 1)
            for pages in (k_pages, v_pages)
        )
        if mask is False:
            attend_fully(q[own], keys, values, out[own])
        else:
            visible = {"is_causal": True} if mask is True else {"attn_mask": mask}
            queries = q[own].transpose(0, 1)[None]
            mixed = sdpa(queries, keys[None], values[None], enable_gqa=True, **visible)
            out[own] = mixed[0].transpose(0, 1)
    return out
