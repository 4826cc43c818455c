"""A CUDA graph's behaviour on a CPU: a replay runs the recorded ops on the recorded memory, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_models.runtime.graphs import CudaGraphs
from tests.helpers.backends import use_torch_versions


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket.__name__ in ("item", "_local_scalar_dense", "nonzero"):
            assert args[0].dtype == torch.float64, "a graph cannot wait"  # float64 is a Python number that was traced
        self.ops.append((op, args, kwargs or {}, result))
        return result

    def play(self):
        for op, args, kwargs, recorded in self.ops:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record_graphs_on_the_cpu(monkeypatch):
    """Returns the log: "record" and "replay"."""
    log = []
    use_torch_versions(monkeypatch)  # The tape sees only torch's operators.

    def record(self, function, device):
        log.append("record")
        with _Tape() as tape:
            output = function()
        return lambda: (log.append("replay"), tape.play()), output

    monkeypatch.setattr(CudaGraphs, "records_on", lambda self, device: True)
    monkeypatch.setattr(CudaGraphs, "record", record)
    return log


def counting_backend():
    """A compiler backend that runs what was traced, and lists it."""

    def backend(graph, inputs):
        backend.graphs.append(graph)
        return graph

    backend.graphs = []
    torch.compiler.reset()
    return backend
