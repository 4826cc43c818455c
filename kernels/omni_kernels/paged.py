"""Attention over K/V in pages. A forward pass stores its K/V first, so this serves prefill, decode and diffusion."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.attention import sdpa
from omni_kernels.dispatch import op
from omni_kernels.transfer import send

MOST_KEY_SPLITS = 32
_PAGES_PER_SPLIT = 4  # With fewer keys than this, merging the splits costs more than they save.


def key_splits(rows: int, longest: int, pages: int) -> int:
    """How many GPU thread blocks share each row's keys. Unsplit, a decoding row would use only one per K/V head.

    It depends only on shapes, so it stays valid in a CUDA graph.
    """
    query_blocks = rows * -(-longest // 16)
    return max(1, min(pages // _PAGES_PER_SPLIT, MOST_KEY_SPLITS // query_blocks))


class PagedRow(NamedTuple):
    """A run of queries. Position i sees position j < `context` if j // block <= i // block, so 1 is causal."""

    first: int  # the first query's position
    length: int
    context: int
    pages: Sequence[int]
    block: int = 1

    def slots(self, page_size: int) -> list[int]:
        """Where each query's own K/V goes, counted in tokens from the start of the pool."""
        positions = range(self.first, self.first + self.length)
        return [self.pages[at // page_size] * page_size + at % page_size for at in positions]

    def entry(self, start: int, width: int) -> list[int]:
        """The row's line in the table: five fields, then its pages, padded with zeros to `width`."""
        padding = [0] * (width - len(self.pages))
        return [start, self.length, self.first, self.context, self.block, *self.pages, *padding]


class PagedRows:
    """The rows of one forward pass. Built once, used by every layer."""

    eager = True  # The torch version slices by host-side lengths, which a CUDA graph would freeze.

    def __init__(self, rows: Sequence[PagedRow], page_size: int, device: torch.device) -> None:
        self.rows = rows
        self.page_size = page_size
        self.device = device
        self.starts = [0, *accumulate(row.length for row in rows)]
        self.longest = max(row.length for row in rows)
        self.key_splits = key_splits(len(rows), self.longest, max(len(row.pages) for row in rows))
        self.variant = (self.longest == 1, self.key_splits > 1)  # Decoding and split keys have kernels of their own.

    @cached_property
    def slots(self) -> Tensor:
        slots = [slot for row in self.rows for slot in row.slots(self.page_size)]
        return send(torch.tensor(slots), self.device)

    @cached_property
    def table(self) -> Tensor:
        width = max(len(row.pages) for row in self.rows)
        table = [row.entry(start, width) for start, row in zip(self.starts, self.rows, strict=False)]
        return send(torch.tensor(table, dtype=torch.int32), self.device)

    @cached_property
    def plans(self) -> list[tuple[int | Tensor, int, Tensor | bool]]:
        """For the torch version: each row's slots, its context length and its mask."""
        return [(self._context_slots(row), row.context, self._mask(row)) for row in self.rows]

    def _context_slots(self, row: PagedRow) -> int | Tensor:
        """The slots of the row's keys, or only the first slot if they are contiguous."""
        used_pages = -(-row.context // self.page_size)
        pages = list(row.pages[:used_pages])
        if pages == list(range(pages[0], pages[0] + len(pages))):
            return pages[0] * self.page_size
        slots = torch.tensor(pages)[:, None] * self.page_size + torch.arange(self.page_size)
        return slots.flatten()[: row.context].to(self.device)

    def _mask(self, row: PagedRow) -> Tensor | bool:
        """False if every query sees every key, True for plain causal attention, and otherwise [queries, keys]."""
        if row.first // row.block >= (row.context - 1) // row.block:
            return False
        if (row.first, row.length, row.block) == (0, row.context, 1):
            return True
        blocks = torch.arange(row.context, device=self.device) // row.block
        return blocks <= blocks[row.first : row.first + row.length, None]


class FixedRows(NamedTuple):
    """Rows described only by a table on the device. Each has room for `longest` queries, and unused ones give 0."""

    table: Tensor
    longest: int

    @property
    def eager(self) -> bool:
        return False

    @property
    def key_splits(self) -> int:
        return key_splits(len(self.table), self.longest, self.table.shape[1] - 5)

    @property
    def variant(self) -> tuple[str, bool, bool]:
        return "fixed", self.longest == 1, self.key_splits > 1


@op(native=True)
def paged_attention(q: Tensor, k_pages: Tensor, v_pages: Tensor, rows: PagedRows | FixedRows) -> Tensor:
    """q: [tokens, heads, head_dim]; the pages: [pages, page_size, kv_heads, head_dim]. Unused slots may hold NaN."""
    if isinstance(rows, FixedRows):
        return _attend_by_table(q, k_pages, v_pages, rows.table)
    k = k_pages.flatten(0, 1)  # [slots, kv_heads, head_dim]
    v = v_pages.flatten(0, 1)
    outputs = []

    if rows.longest == 1 and all(mask is False for *_, mask in rows.plans):
        # In decoding, the query heads that share a K/V head act as that head's queries.
        grouped = q.reshape(len(q), 1, k.shape[1], -1, k.shape[2])  # [rows, 1, kv_heads, group, head_dim]
        for own, (where, context, _) in zip(grouped.unbind(), rows.plans, strict=True):
            outputs.append(sdpa(own, _gathered(k, where, context), _gathered(v, where, context)))
        return torch.cat(outputs).reshape(q.shape).to(q.dtype)

    lengths = [row.length for row in rows.rows]
    for own, (where, context, mask) in zip(q.split(lengths), rows.plans, strict=True):
        keys = _gathered(k, where, context)
        values = _gathered(v, where, context)
        visible = {"is_causal": mask} if isinstance(mask, bool) else {"attn_mask": mask}
        mixed = sdpa(own.transpose(0, 1)[None], keys, values, enable_gqa=True, **visible)
        outputs.append(mixed[0].transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


def _gathered(slots: Tensor, where: int | Tensor, context: int) -> Tensor:
    """One row's keys or values, as [1, kv_heads, context, head_dim]."""
    own = slots.narrow(0, where, context) if isinstance(where, int) else slots.index_select(0, where)
    return own.transpose(0, 1)[None]


def _attend_by_table(q: Tensor, k_pages: Tensor, v_pages: Tensor, table: Tensor) -> Tensor:
    """For CUDA graphs and compilation: all shapes follow from the table's, and its values are never read back."""
    _, length, first, context, block = table[:, :5, None, None].unbind(1)  # each [rows, 1, 1]
    # [rows, queries, kv_heads, group, head_dim]
    queries = q.float().unflatten(0, (table.shape[0], -1)).unflatten(2, (k_pages.shape[2], -1))
    at = torch.arange(queries.shape[1], device=q.device)[:, None]
    keys = torch.arange((table.shape[1] - 5) * k_pages.shape[1], device=q.device)
    in_context = keys < context  # [rows, 1, keys]
    block_end = ((first + at) // block + 1) * block  # [rows, queries, 1]
    visible = in_context & (keys < block_end) & (at < length)  # [rows, queries, keys]

    def gather(pages: Tensor) -> Tensor:
        """[rows, keys, kv_heads, head_dim]. Slots past the context become 0, since they may hold NaN."""
        return torch.where(in_context[:, 0, :, None, None], pages[table[:, 5:]].flatten(1, 2), 0).float()

    k = gather(k_pages)
    v = gather(v_pages)
    scores = _matmul(queries.permute(0, 2, 3, 1, 4), k.permute(0, 2, 3, 1)) * q.shape[2] ** -0.5
    visible = visible[:, None, None]
    weights = torch.where(visible, scores, -torch.inf).softmax(-1)
    weights = torch.where(visible, weights, 0)  # An unused query sees no key, so its softmax is NaN.
    mixed = _matmul(weights, v.transpose(1, 2))  # [rows, kv_heads, group, queries, head_dim]
    return mixed.permute(0, 3, 1, 2, 4).reshape(q.shape).to(q.dtype)


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    """Multiplies [rows, kv_heads, group, queries, n] by [rows, kv_heads, n, m]."""
    if torch.compiler.is_dynamo_compiling() and x.shape[3] == 1:
        # For one query, use a multiply and a sum, which the compiler can fuse.
        return (x[..., None] * y[:, :, None, None]).sum(-2)
    return (x.flatten(2, 3) @ y).unflatten(2, x.shape[2:4])
