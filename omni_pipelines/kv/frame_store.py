"""Keeps the K/V of worlds in a paged cache. A page holds one latent frame, so a window slides by whole pages.

A frame's pages are never written once it is finished. So a fork shares them by holding the same `Pages`, and they are
freed when the last world lets go of that, whether it slid past them, failed in a step, was closed or was forgotten.
"""

import weakref
from collections import deque
from dataclasses import dataclass, replace

import torch

from omni_models.cosmos3.inputs import Layers, length_of
from omni_models.runtime.memory import free_bytes
from omni_models.runtime.rollback import deferred_interrupts
from omni_pipelines.kv.caches import PagedCache
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.kv.manager import BlockTable
from omni_pipelines.kv.storage import PageShape
from omni_pipelines.spec.limits import gib

_SHARE_OF_FREE_MEMORY = 0.6  # The rest is for forward passes and the VAE.


@dataclass(frozen=True, eq=False)
class Pages:
    """Pages that stay allocated for as long as this object lives."""

    numbers: tuple[int, ...]


class FrameStore:
    """The pages of all worlds with one frame size. The caller must pause the engine: a pool moves as it grows."""

    def __init__(self, shape: PageShape, device: torch.device) -> None:
        capacity = int(free_bytes(device) * _SHARE_OF_FREE_MEMORY) // shape.nbytes
        self._cache = PagedCache(KVCacheConfig(), shape, capacity, device)
        self.pool = self._cache.pool
        self._block_tables: dict[weakref.ref[Pages], BlockTable] = {}
        # The garbage collector may run on any thread and inside any lock, so it only adds to this queue.
        self._abandoned: deque[weakref.ref[Pages]] = deque()

    @property
    def stats(self) -> KVCacheStats:
        with deferred_interrupts():
            self._release_abandoned()
        return self._cache.stats

    def allocate(self, tokens: int) -> Pages:
        block_table = BlockTable(running=True)
        with deferred_interrupts():
            self._release_abandoned()
            if not self._cache.reserve(block_table, tokens):
                room = gib(self._cache.capacity * self.pool.shape.nbytes)
                raise MemoryError(
                    f"The worlds' K/V has filled its {room}. Close some worlds, or give a smaller `window_frames`."
                )
            pages = Pages(tuple(block_table.pages))
            self._block_tables[weakref.ref(pages, self._abandoned.append)] = block_table
        self.pool.ensure(max(pages.numbers) + 1)
        return pages

    def put(self, text: Layers) -> Pages:
        pages = self.allocate(length_of(text))
        self.pool.scatter(pages.numbers, text, 0, length_of(text))
        return pages

    def _release_abandoned(self) -> None:
        while self._abandoned:
            self._cache.release(self._block_tables.pop(self._abandoned.popleft()))


@dataclass(frozen=True)
class History:
    """The frames that the next one sees: the sinks, and the most recent ones."""

    window_frames: int | None  # It counts the next frame too. None keeps every frame.
    sink_frames: int
    frames: tuple[Pages, ...] = ()

    @property
    def pages(self) -> list[int]:
        return [page for frame in self.frames for page in frame.numbers]

    def with_frame(self, frame: Pages) -> "History":
        frames = [*self.frames, frame]
        if len(frames) == self.window_frames:
            del frames[self.sink_frames]
        return replace(self, frames=tuple(frames))
