"""The memory behind page numbers: tensors on the device or the host, and a file on the disk."""

import errno
import math
import os
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from omni_pipelines.kv.tree import Place


class PageShape(NamedTuple):
    layers: int
    planes: int  # K and V, and whatever else a token needs
    tokens: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self[:5]) * self.dtype.itemsize


class PagePool:
    """Grows on demand, one layer at a time, so that growing never needs memory for two whole pools."""

    def __init__(self, shape: PageShape, capacity: int, device: torch.device) -> None:
        self.shape, self.capacity, self.device = shape, capacity, device
        self.layers = [self._allocate(0) for _ in range(shape.layers)]  # each [planes, pages, tokens, heads, head_dim]

    def ensure(self, pages: int) -> None:
        size = self.layers[-1].shape[1]
        if pages <= size:
            return
        larger = max(pages, min(2 * pages, self.capacity))  # Allocate ahead, so that the next request copies nothing.
        for index, old in enumerate(self.layers):
            grown = self._allocate(larger)
            grown[:, :size] = old[:, :size]
            self.layers[index] = grown

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        for index, old in enumerate(self.layers):
            if old.shape[1] > capacity:
                self.layers[index] = self._allocate(capacity).copy_(old[:, :capacity])

    def gather(self, pages: Sequence[int], length: int) -> tuple[tuple[Tensor, ...], ...]:
        """A copy of a sequence's first tokens: for each layer and plane, [length, heads, head_dim]."""
        index = torch.tensor(pages, device=self.device)
        return tuple(tuple(layer.index_select(1, index).flatten(1, 2)[:, :length]) for layer in self.layers)

    def scatter(self, pages: Sequence[int], layers: Sequence[Sequence[Tensor]], start: int, end: int) -> None:
        """Stores a sequence's tokens from `start` to `end`. `layers` is in the form that `gather` gives."""
        size = self.shape.tokens
        all_slots = torch.tensor(pages)[:, None] * size + torch.arange(size)  # [pages, tokens]
        slots = all_slots.flatten()[start:end].to(self.device)
        for stored, planes in zip(self.layers, layers, strict=True):
            new = torch.stack([plane[start:end].to(stored.dtype) for plane in planes])
            stored.flatten(1, 2).index_copy_(1, slots, new)

    def read(self, page: int) -> Tensor:
        self.ensure(page + 1)  # a page can be moved before anything was written to it
        return torch.stack([layer[:, page] for layer in self.layers])

    def write(self, page: int, data: Tensor) -> None:
        self.ensure(page + 1)
        for layer, part in zip(self.layers, data.to(self.device), strict=True):
            layer[:, page] = part

    @torch.inference_mode(False)  # or a pool that grew under inference mode could not be written outside it
    def _allocate(self, pages: int) -> Tensor:
        return torch.empty(self.shape.planes, pages, *self.shape[2:5], dtype=self.shape.dtype, device=self.device)


class PageFile:
    """Pages in an unnamed temporary file, which no other process reads and which is deleted when this one ends."""

    def __init__(self, shape: PageShape, folder: Path | None) -> None:
        self.shape = shape
        self.file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, page: int) -> Tensor:
        self.file.seek(page * self.shape.nbytes)
        data = bytearray(self.file.read(self.shape.nbytes))
        return torch.frombuffer(data, dtype=self.shape.dtype).view(self.shape[:5])

    def write(self, page: int, data: Tensor) -> None:
        self.file.seek(page * self.shape.nbytes)
        # The file has no buffer, so a full disk fails this write and not a later read.
        if self.file.write(data.cpu().view(torch.uint8).numpy().data) != self.shape.nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def copy_page(tiers: Sequence[PagePool | PageFile], source: Place, target: Place) -> None:
    data = tiers[source.tier].read(source.page)
    tiers[target.tier].write(target.page, data)
