"""Decode and refine batches, padded to a few fixed shapes: replayed as CUDA graphs on a GPU, and compiled on a CPU."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

import omni_kernels as kernels
from omni_models.layers.attend import PagedAttention
from omni_models.layers.decoder import MixerState, run_layers
from omni_models.llm.causal import CausalLM
from omni_models.runtime.compiling import CompiledLayers, mark_dynamic
from omni_models.runtime.graphs import CudaGraphCache
from omni_pipelines.kv.state_pool import StatePool
from omni_pipelines.kv.storage import PagePool
from omni_pipelines.text.layout import Position
from omni_pipelines.text.mixer_states import LiveStates, with_states

_NO_ROW = kernels.PagedRow(first=0, length=0, context=0, pages=())
_NO_STATE = kernels.StateRow(length=0, slot=0, is_new=False)
_FEWEST_PAGES = 4


class DecodeGraphRunner:
    def __init__(self, model: CausalLM, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> None:
        self.model = model
        self.graph_cache = CudaGraphCache(graphs=cuda_graphs)
        self.compiled = compiled
        self.weights: object = None  # identifies the model's weights. The engine updates it when they change.

    def takes(self, rows: Sequence[kernels.PagedRow]) -> bool:
        """Whether this batch should run in a fixed shape. Prefills do not, since their lengths vary too much."""
        device = self.model.device
        if self.compiled is None:
            is_worthwhile = self.graph_cache.is_in_use(device)
        else:  # The native kernels are faster than compiled code, and faster still without padding.
            is_worthwhile = kernels.paged_attention.backend(device) != "native"
        return is_worthwhile and all(row.length <= row.block for row in rows)

    def run(
        self,
        pool: PagePool,
        rows: Sequence[kernels.PagedRow],
        texts: Sequence[Sequence[tuple[int, Position]]],
        states: LiveStates | None = None,
    ) -> tuple[Tensor, Sequence[int]]:
        """The hidden states, and each row's offset in them. Rows, queries and pages are padded to powers of two."""
        count = _bucket(len(rows))
        longest = _bucket(max(row.length for row in rows))
        most_pages = max(len(row.pages) for row in rows)
        width = _bucket(max(_FEWEST_PAGES, most_pages))

        starts = range(0, count * longest, longest)
        padded = list(rows) + [_NO_ROW] * (count - len(rows))
        table = [row.entry(start, width) for start, row in zip(starts, padded, strict=True)]

        # Each token is (id, position, slot, source). Padding has the first token's slot and source.
        page_size = pool.shape.tokens
        first_slot = rows[0].slots(page_size)[0]
        tokens = [(0, 0, first_slot, 0)] * (count * longest)
        for start, row, text in zip(starts, rows, texts, strict=False):
            sources = range(start, start + row.length)
            row_ids = [token for token, _ in text]
            positions = [position[0] for _, position in text]  # Text has one position on all three axes.
            tokens[start : sources.stop] = zip(row_ids, positions, row.slots(page_size), sources, strict=True)

        stored = pool.layers if states is None else [*pool.layers, *states.pool.tensors]
        addresses = tuple(tensor.data_ptr() for tensor in stored)
        self.graph_cache.depend_on((self.weights, addresses, stored[0].shape, stored[-1].shape))
        key = (count, longest, width)
        inputs = [torch.tensor(table, dtype=torch.int32), torch.tensor(tokens).T.contiguous()]
        if states is None:
            return self.graph_cache.run(key, partial(self._forward, pool, None), inputs, pool.device), starts
        return self._run_once(key, pool, states, inputs), starts

    def _run_once(self, key: Hashable, pool: PagePool, states: LiveStates, inputs: list[Tensor]) -> Tensor:
        """Recording a graph repeats the forward pass, which would advance the states again.

        So it is recorded on a pass that can be repeated: the first row starts from zeros, and the others change no
        state. The real pass then overwrites the K/V that this one has stored.
        """
        graphs, count = self.graph_cache, len(inputs[0])
        forward = partial(self._forward, pool, states.pool)
        if graphs.records_on(pool.device) and not graphs.has_graph(key):
            first = states.rows[0]._replace(is_new=True)
            with states.pool.borrowed(first.slot):
                graphs.run(key, forward, [*inputs, _state_table([first], count)], pool.device)
        inputs = [*inputs, _state_table(states.rows, count)]
        return graphs.run(key, forward, inputs, pool.device, is_eager=lambda: not graphs.has_graph(key))

    def _forward(
        self, pool: PagePool, states: StatePool | None, table: Tensor, tokens: Tensor, state_table: Tensor | None = None
    ) -> Tensor:
        ids, positions, slots, sources = tokens
        hidden_states, rope = self.model.embed(ids, positions)
        rows = kernels.FixedRows(mark_dynamic(table, 0, 1), len(ids) // len(table))
        own_pages = mark_dynamic(slots // pool.shape.tokens, 0)
        own_offsets = mark_dynamic(slots % pool.shape.tokens, 0)
        attends: list[MixerState] = [
            PagedAttention(mark_dynamic(pages, 1), rows, own_pages, own_offsets, mark_dynamic(sources, 0))
            for pages in pool.layers
        ]
        if states is not None and state_table is not None:
            for tensor in states.tensors:
                mark_dynamic(tensor, 0)
            attends = with_states(self.model, attends, states, kernels.FixedStateRows(mark_dynamic(state_table, 0)))
        # With Triton kernels and a CUDA graph, `torch.compile` has nothing left to gain.
        compiled = self.compiled if kernels.paged_attention.backend(pool.device) == "torch" else None
        run = compiled or run_layers
        return run(self.model.layers, hidden_states, rope, attends, quantized_matmuls=self.model.quantized_matmuls)


def _state_table(rows: Sequence[kernels.StateRow], count: int) -> Tensor:
    padded = list(rows) + [_NO_STATE] * (count - len(rows))
    return torch.tensor([row.entry(start) for start, row in enumerate(padded)], dtype=torch.int32)


def _bucket(count: int) -> int:
    """Round up to a power of two."""
    return 1 << (count - 1).bit_length()
