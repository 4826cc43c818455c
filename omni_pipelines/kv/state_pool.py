"""The memory behind slot numbers: the live recurrent states of a hybrid model, and their copies to and from pages."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_pipelines.kv.storage import PagePool, PageShape


class StateShape(NamedTuple):
    layers: int
    conv_inputs: tuple[int, ...]  # the last inputs of a layer's convolution, in `dtype`
    matrices: tuple[int, ...]  # in float32
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        conv_bytes = math.prod(self.conv_inputs) * self.dtype.itemsize
        matrix_bytes = math.prod(self.matrices) * torch.float32.itemsize
        return self.layers * (conv_bytes + matrix_bytes)

    def pages(self, page: PageShape) -> int:
        return -(-self.nbytes // page.nbytes)


class StatePool:
    """Grows on demand, one tensor at a time, as a `PagePool` does."""

    def __init__(self, shape: StateShape, capacity: int, device: torch.device) -> None:
        self.shape, self.capacity, self.device = shape, capacity, device
        self.conv_inputs = [self._allocate((0, *shape.conv_inputs), shape.dtype) for _ in range(shape.layers)]
        self.matrices = [self._allocate((0, *shape.matrices), torch.float32) for _ in range(shape.layers)]

    @property
    def tensors(self) -> list[Tensor]:
        """Each is [slots, ...]."""
        return [*self.conv_inputs, *self.matrices]

    def ensure(self, slots: int) -> None:
        size = len(self.matrices[-1])
        if slots <= size:
            return
        larger = max(slots, min(2 * slots, self.capacity))
        for layers in (self.conv_inputs, self.matrices):
            for index, old in enumerate(layers):
                grown = self._allocate((larger, *old.shape[1:]), old.dtype)
                grown[:size] = old[:size]
                layers[index] = grown

    @contextmanager
    def borrowed(self, slot: int) -> Iterator[None]:
        """The slot may be overwritten inside the block, and gets its state back afterwards."""
        copies = [tensor[slot].clone() for tensor in self.tensors]
        yield
        for tensor, copy in zip(self.tensors, copies, strict=True):
            tensor[slot] = copy

    def save(self, pool: PagePool, slot: int, pages: Sequence[int]) -> None:
        """Copy a state's bytes into pages, whatever their dtype and shape."""
        pool.ensure(max(pages) + 1)
        staged, parts = self._stage(pool, len(pages))
        for part, tensor in zip(parts, self.tensors, strict=True):
            part.copy_(_bytes_of(tensor[slot]))
        index = send(torch.tensor(pages), self.device)
        for layer, source in zip(pool.layers, staged, strict=True):
            layer.index_copy_(1, index, source)

    def load(self, pool: PagePool, slot: int, pages: Sequence[int]) -> None:
        self.ensure(slot + 1)
        staged, parts = self._stage(pool, len(pages))
        index = send(torch.tensor(pages), self.device)
        for layer, target in zip(pool.layers, staged, strict=True):
            torch.index_select(layer, 1, index, out=target)
        for part, tensor in zip(parts, self.tensors, strict=True):
            _bytes_of(tensor[slot]).copy_(part)

    def _stage(self, pool: PagePool, pages: int) -> tuple[Tensor, Sequence[Tensor]]:
        """One buffer, as [layers, planes, pages, tokens, heads, head_dim] and as bytes for each of `tensors`."""
        page = pool.shape
        staged = torch.empty(page.layers, page.planes, pages, *page[2:5], dtype=page.dtype, device=self.device)
        sizes = [tensor[0].nbytes for tensor in self.tensors]
        return staged, _bytes_of(staged)[: sum(sizes)].split(sizes)

    @torch.inference_mode(False)  # or a pool that grew under inference mode could not be written outside it
    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
