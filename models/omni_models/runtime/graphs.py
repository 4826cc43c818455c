"""Captures forward passes as CUDA graphs over fixed input buffers, and replays them without per-kernel launches."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni_kernels import TRITON_OPS
from omni_kernels.dispatch import is_finite, require_close
from omni_kernels.transfer import send
from omni_models.runtime.fingerprint import fingerprint

_MOST_SHAPES = 64
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process, whichever model it is for.


class CudaGraphs:
    """Captures functions as CUDA graphs. To share working memory, they all use one memory pool and one stream."""

    def __init__(self) -> None:
        self.pool: Any = None  # torch's handle has no public type
        self.stream: Any = None

    def records_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, function: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
        """Returns a function that replays the graph, and the tensor that each replay writes its result to.

        `torch.cuda.graph` is avoided, because it synchronizes the whole device, and so stalls every other thread.
        """
        with _CAPTURING, torch.cuda.device(device):
            if self.pool is None:
                self.pool = torch.cuda.graph_pool_handle()
                self.stream = torch.cuda.Stream(device)
            graph = torch.cuda.CUDAGraph()
            caller = torch.cuda.current_stream(device)
            self.stream.wait_stream(caller)
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    output = function()
                finally:
                    graph.capture_end()
            caller.wait_stream(self.stream)
        return graph.replay, output


@dataclass
class _Shape:
    buffers: list[Tensor]
    graph: tuple[Callable[[], None], Tensor] | None = None


class CudaGraphCache:
    """Input buffers and a CUDA graph for each batch shape. The owner must hold its lock while it uses them."""

    def __init__(self, *, graphs: bool) -> None:
        self.graphs = graphs
        self._recorder = CudaGraphs()
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._frozen: Hashable = None

    def records_on(self, device: torch.device) -> bool:
        return self.graphs and self._recorder.records_on(device)

    def is_in_use(self, device: torch.device) -> bool:
        """Like `records_on`, but warns if the device has no CUDA graphs. Use it when only graphs were requested."""
        if not self._recorder.records_on(device):
            warnings.warn(f"`cuda_graphs` has no effect on {device}. Move the model to an NVIDIA GPU.", stacklevel=1)
        return self.records_on(device)

    def has_graph(self, key: Hashable) -> bool:
        return key in self._shapes and self._shapes[key].graph is not None

    def depend_on(self, frozen: Hashable) -> None:
        """Drops all graphs if `frozen` has changed. It identifies everything a graph reads besides its buffers."""
        if frozen != self._frozen:
            self._frozen = frozen
            self._shapes = OrderedDict()
            self._recorder = CudaGraphs()

    @torch.inference_mode()
    def run(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        device: torch.device,
        is_eager: Callable[[], bool] = lambda: False,
    ) -> Tensor:
        """Returns `function(*inputs)`, which may be called twice. Every run overwrites the input buffers completely."""
        if not self.records_on(device) or is_eager():  # Without a graph there is no reason to keep buffers.
            return function(*(send(x, device).clone() for x in inputs))

        # Reinserting the shape moves it to the end, so the least recently used one is evicted.
        shape = self._shapes.pop(key, None)
        if shape is None:
            shape = _Shape([torch.empty_like(x, device=device) for x in inputs])
        self._shapes[key] = shape
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.popitem(last=False)
        for buffer, given in zip(shape.buffers, inputs, strict=True):
            buffer.copy_(given, non_blocking=True)
        if shape.graph is not None:
            replay, output = shape.graph
            replay()
            return output.clone()

        # This warm-up run compiles, and lets each kernel run its self-check, which may rule out a graph. A kernel
        # that is still unchecked would synchronize with the host during capture, so then a later run is captured.
        inconclusive = _inconclusive_checks()
        expected = function(*shape.buffers)
        if not is_eager() and _inconclusive_checks() == inconclusive and is_finite(expected):
            self._record(shape, function, expected)
        return expected

    def _record(self, shape: _Shape, function: Callable[..., Tensor], expected: Tensor) -> None:
        try:
            replay, output = self._recorder.record(lambda: function(*shape.buffers), expected.device)
            replay()
            require_close(output, expected)
        except (RuntimeError, ArithmeticError) as error:
            self.graphs = False
            warnings.warn(f"A CUDA graph failed its check, so kernels are launched one by one: {error}", stacklevel=2)
        else:
            shape.graph = (replay, output)


def _inconclusive_checks() -> int:
    return sum(op.inconclusive_checks for op in TRITON_OPS)


def frozen_state(module: nn.Module) -> Hashable:
    """What a CUDA graph bakes in from a module: its adapters' settings and the addresses of its weights."""
    settings = fingerprint(module, probe=False)
    addresses = tuple(weight.data_ptr() for weight in module.parameters() if type(weight) is nn.Parameter)
    return settings, addresses
