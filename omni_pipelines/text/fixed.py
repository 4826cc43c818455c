"""Decode and refine passes in a few fixed shapes: replayed as graphs on a GPU, and compiled on a CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.layers.attend import Attend, PagedAttention
from omni_models.layers.decoder import run_layers
from omni_models.llm.models import CausalLM
from omni_models.runtime.compiling import CompiledLayers, vary
from omni_models.runtime.graphs import Replays
from omni_pipelines.kv.storage import PagePool

_NO_ROW = kernels.PagedRow(first=0, length=0, context=0, pages=())
_FEWEST_PAGES = 4


class FixedPasses:
    def __init__(self, model: CausalLM, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> None:
        self.model, self.replays, self.compiled = model, Replays(graphs=cuda_graphs), compiled
        self.weights: object = None  # the engine says when they change

    def takes(self, rows: Sequence[kernels.PagedRow]) -> bool:
        """Prompts are not read here, since their lengths vary too much."""
        is_worthwhile = self.compiled is not None or self.replays.is_in_use(self.model.device)
        return is_worthwhile and all(row.length <= row.block for row in rows)

    def run(self, pool: PagePool, rows: Sequence[kernels.PagedRow], ids: Sequence[Sequence[int]]) -> tuple[Tensor, Any]:
        """The hidden states, and where each row's start. Rows, queries and pages are padded to powers of two."""
        count, longest = _bucket(len(rows)), _bucket(max(row.length for row in rows))
        width = _bucket(max(_FEWEST_PAGES, *(len(row.pages) for row in rows)))
        starts, size = range(0, count * longest, longest), pool.shape.tokens
        padded = [*rows, *[_NO_ROW] * (count - len(rows))]
        table = [row.entry(start, width) for start, row in zip(starts, padded, strict=True)]
        tokens = [(0, 0, rows[0].slots(size)[0], 0)] * (count * longest)  # id, position, slot and source
        for start, row, own in zip(starts, rows, ids, strict=False):
            places = range(start, start + row.length)
            positions = range(row.first, row.first + row.length)
            tokens[start : places.stop] = zip(own, positions, row.slots(size), places, strict=True)

        self.replays.depend_on((self.weights, tuple(layer.data_ptr() for layer in pool.layers), pool.layers[0].shape))
        inputs = [torch.tensor(table, dtype=torch.int32), torch.tensor(tokens).T.contiguous()]
        return self.replays.run((count, longest, width), partial(self._pass, pool), inputs, pool.device), starts

    def _pass(self, pool: PagePool, table: Tensor, tokens: Tensor) -> Tensor:
        ids, positions, slots, sources = tokens
        hidden_states, rope = self.model.embed(ids, positions)
        rows = kernels.FixedRows(vary(table, 0, 1), len(ids) // len(table))
        own_pages, own_offsets = vary(slots // pool.shape.tokens, 0), vary(slots % pool.shape.tokens, 0)
        attends: list[Attend] = [
            PagedAttention(vary(pages, 1), rows, own_pages, own_offsets, vary(sources, 0)) for pages in pool.layers
        ]
        # Triton's kernels and a graph leave the compiler nothing to gain.
        compiled = self.compiled if kernels.paged_attention.backend(pool.device) == "torch" else None
        return (compiled or run_layers)(self.model.layers, hidden_states, rope, attends)


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()
