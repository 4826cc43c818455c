"""The one graph runner: passes run from fixed buffers, so that a GPU can replay them without a launch from the host."""

import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni_kernels import OPS
from omni_kernels.dispatch import is_finite, require_close
from omni_kernels.transfer import send
from omni_models.runtime.fingerprint import fingerprint

_MOST_SHAPES = 64
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process, whichever model it is for.


class CudaGraphs:
    """Records functions into graphs that share their working memory, which takes one pool and one stream."""

    def __init__(self) -> None:
        self.pool: Any = None
        self.stream: Any = None

    def records_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, function: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
        """What replays it, and where its result appears.

        `torch.cuda.graph` is avoided, because it synchronizes the whole device, and so stalls every other thread.
        """
        with _CAPTURING, torch.cuda.device(device):
            if self.pool is None:
                self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
            graph, caller = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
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


class Replays:
    """A set of buffers and a graph for each shape of pass. Its owner holds the lock."""

    def __init__(self, *, graphs: bool) -> None:
        self.graphs, self._recorder = graphs, CudaGraphs()
        self._shapes: OrderedDict[Hashable, _Shape] = OrderedDict()
        self._frozen: Hashable = None

    def records_on(self, device: torch.device) -> bool:
        return self.graphs and self._recorder.records_on(device)

    def is_in_use(self, device: torch.device) -> bool:
        """For an owner that was asked for graphs and nothing else, and so has to say if it cannot have them."""
        if not self._recorder.records_on(device):
            warnings.warn(f"`cuda_graphs` has no effect on {device}. Move the model to an NVIDIA GPU.", stacklevel=1)
        return self.records_on(device)

    def depend_on(self, frozen: Hashable) -> None:
        """`frozen` stands for all that a graph reads besides its buffers. If it has changed, the graphs go."""
        if frozen != self._frozen:
            self._frozen, self._shapes, self._recorder = frozen, OrderedDict(), CudaGraphs()

    @torch.inference_mode()
    def run(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        inputs: Sequence[Tensor],
        device: torch.device,
        is_eager: Callable[[], bool] = lambda: False,
    ) -> Tensor:
        """`function(*inputs)`, which may be run twice. The inputs overwrite their buffers whole, so none is stale."""
        if not self.records_on(device) or is_eager():  # then no buffer is worth keeping
            return function(*(send(x, device).clone() for x in inputs))
        shape = self._shapes.pop(key, None) or _Shape([torch.empty_like(x, device=device) for x in inputs])
        self._shapes[key] = shape
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes.popitem(last=False)
        for buffer, given in zip(shape.buffers, inputs, strict=True):
            buffer.copy_(given, non_blocking=True)
        if shape.graph is not None:
            replay, output = shape.graph
            replay()
            return output.clone()

        # This run compiles, and lets each kernel check itself, which may make the pass eager. A kernel that is still
        # unchecked afterwards would wait for the host during the capture, so then a later pass is recorded instead.
        inconclusive = _inconclusive_checks()
        expected = function(*shape.buffers)
        if not is_eager() and _inconclusive_checks() == inconclusive and is_finite(expected):
            self._record(shape, function, expected)
        return expected

    def _record(self, shape: _Shape, function: Callable[..., Tensor], expected: Tensor) -> None:
        try:
            replay, output = graph = self._recorder.record(lambda: function(*shape.buffers), expected.device)
            replay()
            require_close(output, expected)
        except (RuntimeError, ArithmeticError) as error:
            self.graphs = False
            warnings.warn(f"A CUDA graph failed its check, so passes are launched one by one: {error}", stacklevel=2)
        else:
            shape.graph = graph


def _inconclusive_checks() -> int:
    return sum(op.inconclusive_checks for op in OPS)


def frozen_state(module: nn.Module) -> Hashable:
    """What a graph keeps of a module: its adapters' settings, and where its weights lie."""
    return fingerprint(module, probe=False), tuple(x.data_ptr() for x in module.parameters() if type(x) is nn.Parameter)
