"""Host memory that is labelled as a GPU's, and the count of how much of it is in use."""

import ctypes
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils.dlpack import to_dlpack

CPU = torch.device("cpu")
_DLPACK_CUDA = 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Card:
    total: int = 2**30
    allocated: int = 0
    peak: int = 0

    def allocate(self, count):
        if self.allocated + count > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {count} bytes.")
        self.allocated += count
        self.peak = max(self.peak, self.allocated)

    def free(self, count):
        self.allocated -= count


CARDS = [Card(), Card()]


@contextmanager
def only_free(count):
    """Leaves the first GPU `count` bytes beyond what it holds."""
    card = CARDS[0]
    total, card.total = card.total, card.allocated + count
    try:
        yield
    finally:
        card.total = total


def on_device(tensor, index):
    """Hands a fresh CPU tensor's memory to a GPU, by changing the device in its DLPack description."""
    capsule = to_dlpack(tensor)
    device_field = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    (ctypes.c_int32 * 2).from_address(device_field)[:] = [_DLPACK_CUDA, index]
    moved = torch._C._from_dlpack(capsule)
    storage = moved.untyped_storage()
    CARDS[index].allocate(storage.nbytes())
    weakref.finalize(storage, CARDS[index].free, storage.nbytes())
    return moved


def on_host(tensor):
    """A CPU tensor on a GPU tensor's memory. It does not keep that memory alive."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def pin(tensor):
    tensor.untyped_storage().pretend_pinned = True
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "pretend_pinned")
