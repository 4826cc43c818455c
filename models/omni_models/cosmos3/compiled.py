"""The generation tower, compiled. Texts and rows lie in fixed buffers, so one graph serves every prompt."""

import threading
import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.compiling import CompiledLayers, vary
from omni_models.cosmos3.inputs import Layers
from omni_models.cosmos3.media_attention import StackInput
from omni_models.decoder import Rope
from omni_models.replay import Replays, frozen_state

_TEXT_STEP = 1024  # tokens by which the text buffer grows


class _LayerAttention(NamedTuple):
    text_k: Tensor
    text_v: Tensor
    rows: kernels.AttentionRows  # of all branches, so that they share one launch
    fp8_products: bool

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return kernels.attention(q, k, v, self.text_k, self.text_v, self.rows, False)


class CompiledStack:
    """Threads take turns at the buffers, a pass at a time."""

    def __init__(self, *, cuda_graphs: bool, **options: Any) -> None:
        self._compiled, self._replays = CompiledLayers(**options), Replays(graphs=cuda_graphs)
        self._lock = threading.Lock()
        self._text: Tensor | None = None  # [layers, 2, tokens, kv_heads, head_dim]
        self._loaded: list[weakref.ref[Tensor]] = []  # whose copies it holds

    def release(self) -> None:
        """Free the buffers and graphs. The compiled code stays."""
        with self._lock:
            self._text, self._loaded = None, []
            self._replays.depend_on(None)

    @staticmethod
    def takes(inputs: StackInput) -> bool:
        if weighted := any(branch.control_weights for branch in inputs.attend.branches):
            warnings.warn("Passes with `control_weights` are not compiled.", stacklevel=1)
        return not weighted

    @torch.inference_mode()
    def __call__(self, layers: nn.ModuleList, inputs: StackInput) -> Tensor:
        branches, device, fp8 = inputs.attend.branches, inputs.hidden_states.device, inputs.attend.fp8_products
        lengths, prefixes, offset = [], [], 0
        for branch in branches:
            lengths += [span[1] for span in branch.rows.spans]
            prefixes += [(offset + start, length) for _, _, start, length in branch.rows.spans]
            offset += len(branch.text[0][0])
        rows = kernels.AttentionRows(lengths, prefixes, device)
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        with self._lock:
            text = self._load(layers, [branch.text for branch in branches], offset)
            function = partial(self._pass, layers, text, rows.host_table, fp8)
            tensors = (inputs.hidden_states, *inputs.rope, rows.table)
            return self._replays.run((*lengths, fp8, autocast), function, tensors, device, lambda: rows.eager)

    def _pass(self, layers: nn.ModuleList, text: Tensor, host_table: Tensor, fp8: bool, *buffers: Tensor) -> Tensor:
        hidden_states, cos, sin, table = buffers
        rows = kernels.AttentionRows.of_tables(vary(table, 0), table if table.is_cpu else vary(host_table, 0))
        attends = (_LayerAttention(vary(k, 0), vary(v, 0), rows, fp8) for k, v in text)
        return self._compiled(zip(layers, attends, strict=True), hidden_states, Rope(cos, sin))

    def _load(self, layers: nn.ModuleList, texts: Sequence[Layers], tokens: int) -> Tensor:
        """Every call brings new tensors, so this is also where a change of weights or adapters is noticed."""
        marks, text = [one[0][0] for one in texts], self._text
        if text is not None and [id(loaded()) for loaded in self._loaded] == list(map(id, marks)):
            return text
        like, self._loaded = marks[0], []
        if text is None or text.shape[2] < tokens or (text.dtype, text.device) != (like.dtype, like.device):
            self._text = text = None  # before its successor is made
            self._text = text = like.new_empty(len(layers), 2, tokens + -tokens % _TEXT_STEP, *like.shape[1:])
        for stored, kvs in zip(text, zip(*texts, strict=True), strict=True):
            for plane in range(2):
                torch.cat([kv[plane] for kv in kvs], out=stored[plane, :tokens])
        self._replays.depend_on((frozen_state(layers), text.data_ptr(), text.shape))
        self._loaded = list(map(weakref.ref, marks))
        return text
