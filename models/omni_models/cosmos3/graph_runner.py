"""The generation tower on fixed buffers, so that one CUDA graph, or one compiled layer, serves every prompt."""

import threading
import warnings
import weakref
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Layers
from omni_models.cosmos3.stack_input import StackInput
from omni_models.cosmos3.windows import store_clean, window_attends
from omni_models.layers.attend import Attend, PrefixAttention
from omni_models.layers.decoder import run_layers
from omni_models.layers.rope import Rope
from omni_models.runtime.compiling import CompiledLayers, mark_dynamic
from omni_models.runtime.graphs import CudaGraphCache, frozen_state
from omni_models.runtime.thread_state import autocast_dtype

TEXT_STEP = 1024  # tokens by which the text buffer grows


class StackGraphRunner:
    """Threads take turns at the buffers, one forward pass at a time."""

    def __init__(self, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> None:
        self.cuda_graphs, self.compiled = cuda_graphs, compiled
        self._graph_cache = CudaGraphCache(graphs=cuda_graphs)
        self._lock = threading.Lock()
        self._text: Tensor | None = None  # [layers, 2, tokens, kv_heads, head_dim]
        self._loaded: weakref.ref[Tensor] | None = None  # the first tensor of the K/V that it holds a copy of

    def release(self) -> None:
        """Free the buffers and graphs. The compiled code stays."""
        with self._lock:
            self._text = self._loaded = None
            self._graph_cache.depend_on(None)

    def takes(self, layers: nn.ModuleList, inputs: StackInput, attends: list[Attend]) -> bool:
        """Whether this forward pass can run from fixed buffers, and gains from it."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in (inputs.hidden_states, *layers.parameters())):
            return False
        if inputs.has_control_weights or inputs.attention_backend is not None:
            cause = "`control_weights`" if inputs.has_control_weights else "an attention backend of diffusers"
            warnings.warn(f"Forward passes with {cause} are not compiled or replayed as graphs.", stacklevel=1)
            return False
        if inputs.windows:
            return self._takes_windows(inputs)
        if self.compiled is not None:
            return True
        return self._graph_cache.is_in_use(inputs.hidden_states.device) and not _rows_of(attends).eager

    def _takes_windows(self, inputs: StackInput) -> bool:
        """A graph has rows of one length. A first frame's pass, which has null actions, comes only once."""
        if self.compiled is not None:
            warnings.warn("A world's forward passes are not compiled. On a GPU they are still replayed.", stacklevel=1)
        if not self.cuda_graphs or not self._graph_cache.is_in_use(inputs.hidden_states.device):
            return False
        pages = {len(row.own) for window in inputs.windows for row in window.rows}
        return len(pages) == 1 and not any(window.null_tokens for window in inputs.windows)

    @torch.inference_mode()
    def __call__(self, layers: nn.ModuleList, inputs: StackInput, attends: list[Attend]) -> Tensor:
        if inputs.windows:
            return self._run_windows(layers, inputs, cast(kernels.PagedRows, _rows_of(attends)))
        rows, device = _rows_of(attends), inputs.hidden_states.device
        row_lengths = tuple(length for _, length, *_ in rows.spans)
        shape = (row_lengths, inputs.branches[0].skipped_layers, inputs.quantized_matmuls, autocast_dtype(device))
        with self._lock:
            text = self._load(layers, inputs.text)
            function = partial(self._forward, layers, text, rows.host_table, inputs)
            tensors = (inputs.hidden_states, *inputs.rope, rows.table)
            return self._graph_cache.run(shape, function, tensors, device, lambda: rows.eager)

    def _forward(
        self, layers: nn.ModuleList, text: Tensor, host_table: Tensor, inputs: StackInput, *buffers: Tensor
    ) -> Tensor:
        hidden_states, cos, sin, table = buffers
        if table.is_cpu:
            host_table = table
        rows = kernels.AttentionRows.of_tables(mark_dynamic(table, 0), mark_dynamic(host_table, 0))
        attends: list[Attend] = [PrefixAttention(mark_dynamic(k, 0), mark_dynamic(v, 0), rows) for k, v in text]
        run = self.compiled or run_layers
        running = inputs.without_skipped(layers)
        return run(running, hidden_states, Rope(cos, sin), attends, quantized_matmuls=inputs.quantized_matmuls)

    def _run_windows(self, layers: nn.ModuleList, inputs: StackInput, rows: kernels.PagedRows) -> Tensor:
        """Only the device knows the page table, so one graph serves a window wherever it has slid, and every fork."""
        most_pages = max(len(row.pages) for row in rows.rows)
        width = 1 << (most_pages - 1).bit_length()  # A window that is still filling needs only a few graphs.
        entries = [row.entry(start, width) for start, row in zip(rows.starts, rows.rows, strict=False)]
        table, device = torch.tensor(entries, dtype=torch.int32), inputs.hidden_states.device

        pool = tuple((pages.data_ptr(), pages.shape) for pages in inputs.windows[0].pool)
        shape = (pool, table.shape, rows.longest, inputs.wants_only_kv, inputs.quantized_matmuls)
        with self._lock:
            self._graph_cache.depend_on(frozen_state(layers))
            tensors = (inputs.hidden_states, *inputs.rope, send(table, device), rows.slots)
            function = partial(self._forward_windows, layers, inputs)
            return self._graph_cache.run((*shape, autocast_dtype(device)), function, tensors, device)

    def _forward_windows(self, layers: nn.ModuleList, inputs: StackInput, *buffers: Tensor) -> Tensor:
        hidden_states, cos, sin, table, slots = buffers
        attends = window_attends(inputs.windows, kernels.FixedRows(table, len(slots) // len(table)), slots)
        if inputs.wants_only_kv:
            return store_clean(layers, hidden_states, Rope(cos, sin), attends)
        return run_layers(layers, hidden_states, Rope(cos, sin), attends, quantized_matmuls=inputs.quantized_matmuls)

    def _load(self, layers: nn.ModuleList, given: Layers) -> Tensor:
        """Copies the text K/V into the fixed buffer, unless it is there already.

        Every call brings new K/V, so this is also where a change of weights or adapters is noticed.
        """
        first, text = given[0][0], self._text
        if text is not None and self._loaded is not None and self._loaded() is first:
            return text
        self._loaded, tokens = None, len(first)
        if text is None or text.shape[2] < tokens or (text.dtype, text.device) != (first.dtype, first.device):
            self._text = text = None  # The old buffer is freed before the new one is made.
            self._text = text = first.new_empty(len(layers), 2, tokens + -tokens % TEXT_STEP, *first.shape[1:])
        for stored, kv in zip(text, given, strict=True):
            for plane, source in zip(stored, kv, strict=True):
                plane[:tokens] = source
        self._graph_cache.depend_on((frozen_state(layers), text.data_ptr(), text.shape))
        self._loaded = weakref.ref(first)
        return text


def _rows_of(attends: list[Attend]) -> kernels.AttentionRows:
    return cast(PrefixAttention, attends[0]).rows
