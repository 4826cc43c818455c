from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_WAITING_OPS = {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "masked_select", "unique", "_unique2"}


class _Watch(TorchDispatchMode):
    def __init__(self, reads, watched):
        super().__init__()
        self.reads, self.watched = reads, watched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        name = op.overloadpacket.__name__
        masked_index = name.startswith("index") and any(x.dtype == torch.bool for x in tensors)
        if name in _WAITING_OPS or masked_index or any(x is y for x in tensors for y in self.watched):
            self.reads.append(name)
        return op(*args, **kwargs or {})


@contextmanager
def host_reads(*watched):
    """Lists what would make the host wait for a GPU, and every op that touches a `watched` tensor."""
    reads = []

    def tripwire(name, method):
        return lambda *args, **kwargs: reads.append(name) or method(*args, **kwargs)

    with ExitStack() as stack:
        for name in ("tolist", "numpy", "cpu"):  # on a CPU these never reach the dispatcher
            stack.enter_context(mock.patch.object(torch.Tensor, name, tripwire(name, getattr(torch.Tensor, name))))
        stack.enter_context(_Watch(reads, watched))
        yield reads
