"""The generation tower on fixed buffers, so that one CUDA graph, or one compiled layer, serves every prompt."""

import threading
import warnings
import weakref
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.compiling import CompiledLayers, vary
from omni_models.cosmos3.inputs import Layers
from omni_models.cosmos3.media_attention import MediaAttention, StackInput
from omni_models.decoder import Rope, run_layers
from omni_models.replay import Replays, frozen_state

_TEXT_STEP = 1024  # tokens by which the text buffer grows


class _LayerAttention(NamedTuple):
    text_k: Tensor
    text_v: Tensor
    rows: kernels.AttentionRows
    fp8_products: bool

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
        return kernels.attention(q, k, v, self.text_k, self.text_v, self.rows, False, fp8_scale)


class FixedStack:
    """Threads take turns at the buffers, a pass at a time."""

    def __init__(self, *, cuda_graphs: bool, compiled: CompiledLayers | None) -> None:
        self.cuda_graphs, self.compiled = cuda_graphs, compiled
        self._replays = Replays(graphs=cuda_graphs)
        self._lock = threading.Lock()
        self._text: Tensor | None = None  # [layers, 2, tokens, kv_heads, head_dim]
        self._loaded: weakref.ref[Tensor] | None = None  # the first tensor of the K/V that it holds a copy of

    def release(self) -> None:
        """Free the buffers and graphs. The compiled code stays."""
        with self._lock:
            self._text = self._loaded = None
            self._replays.depend_on(None)

    def takes(self, attend: MediaAttention) -> bool:
        if attend.has_control_weights or attend.backend is not None:
            cause = "`control_weights`" if attend.has_control_weights else "an attention backend of diffusers"
            warnings.warn(f"Passes with {cause} are not compiled or replayed as graphs.", stacklevel=1)
            return False
        if self.compiled is not None:
            return True
        return self._replays.is_in_use(attend.rows.table.device) and not attend.rows.eager

    @torch.inference_mode()
    def __call__(self, layers: nn.ModuleList, inputs: StackInput) -> Tensor:
        rows, fp8, device = inputs.attend.rows, inputs.attend.fp8_products, inputs.hidden_states.device
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        key = (tuple(length for _, length, *_ in rows.spans), fp8, autocast)
        with self._lock:
            text = self._load(layers, inputs.attend.text)
            function = partial(self._pass, layers, text, rows.host_table, fp8)
            tensors = (inputs.hidden_states, *inputs.rope, rows.table)
            return self._replays.run(key, function, tensors, device, lambda: rows.eager)

    def _pass(self, layers: nn.ModuleList, text: Tensor, host_table: Tensor, fp8: bool, *buffers: Tensor) -> Tensor:
        hidden_states, cos, sin, table = buffers
        rows = kernels.AttentionRows.of_tables(vary(table, 0), table if table.is_cpu else vary(host_table, 0))
        attends = [_LayerAttention(vary(k, 0), vary(v, 0), rows, fp8) for k, v in text]
        return (self.compiled or run_layers)(layers, hidden_states, Rope(cos, sin), attends)

    def _load(self, layers: nn.ModuleList, given: Layers) -> Tensor:
        """Every call brings new tensors, so this is also where a change of weights or adapters is noticed."""
        first, text = given[0][0], self._text
        if text is not None and self._loaded is not None and self._loaded() is first:
            return text
        self._loaded, tokens = None, len(first)
        if text is None or text.shape[2] < tokens or (text.dtype, text.device) != (first.dtype, first.device):
            self._text = text = None  # before its successor is made
            self._text = text = first.new_empty(len(layers), 2, tokens + -tokens % _TEXT_STEP, *first.shape[1:])
        for stored, kv in zip(text, given, strict=True):
            for plane, source in zip(stored, kv, strict=True):
                plane[:tokens] = source
        self._replays.depend_on((frozen_state(layers), text.data_ptr(), text.shape))
        self._loaded = weakref.ref(first)
        return text
