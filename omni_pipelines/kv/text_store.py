"""Keeps the generator's text K/V between calls, in the same paged cache as the text engine's, grown on demand."""

from collections.abc import Hashable, Iterable

from omni_models.cosmos3.inputs import Layers, Text
from omni_models.runtime.memory import free_bytes
from omni_pipelines.kv.caches import PagedCache
from omni_pipelines.kv.config import KVCacheConfig
from omni_pipelines.kv.manager import BlockTable
from omni_pipelines.kv.storage import PageShape

_CONFIG = KVCacheConfig()
_SHARE_OF_FREE_MEMORY = 0.5


class TextStore:
    """The text K/V of one set of weights. The session manager holds the lock."""

    def __init__(self) -> None:
        self._cache: PagedCache | None = None  # created for the first text, which gives the page shape
        self._handles: set[BlockTable] = set()
        self._max_bytes = 0
        self._max_tokens = 0
        self._room = 0  # the bytes of device memory that it may take, measured when the cache is created

    @property
    def nbytes(self) -> int:
        if self._cache is None:
            return 0
        return self._cache.tiers[0].used * self._cache.pool.shape.nbytes

    def limit(self, max_bytes: int, max_tokens: int) -> None:
        self._max_bytes = max_bytes
        self._max_tokens = max_tokens
        cache = self._cache
        if cache is not None:
            pages_by_bytes = int(min(max_bytes, self._room)) // cache.pool.shape.nbytes
            pages_by_tokens = cache.pages_for(max_tokens)
            cache.resize(min(pages_by_bytes, pages_by_tokens))

    def get(self, text: Text, salt: Hashable) -> Layers | None:
        """A copy of the K/V of the text, or of its longest cached prefix.

        A prefix shorter than a page is ignored. It saves little, and would make a short prompt's exact result depend
        on earlier prompts.
        """
        cache = self._cache
        if cache is None:
            return None
        blocks, length = cache.find(salt, text)
        if length < min(len(text), cache.page_size):
            return None
        return cache.pool.gather(BlockTable(blocks=blocks).pages, length)

    def put(self, text: Text, salt: Hashable, layers: Layers, *, hold: bool) -> BlockTable | None:
        """Store the longest prefix of the text that fits. With `hold`, it may evict held pages and returns a handle."""
        cache = self._cache or self._open(layers)
        block_table = BlockTable(salt)
        if not cache.attach(block_table, text):
            available_pages = cache.capacity
            if not hold:
                available_pages = max(0, available_pages - cache.tiers[0].held)
            length = min(len(text), available_pages * cache.page_size)
            if not length or not cache.start(block_table, text[:length], length, align=cache.page_size):
                return None
            first_new = block_table.shared * cache.page_size
            cache.pool.scatter(cache.pages_of(block_table), layers, first_new, length)
            cache.commit(block_table, text, length, last=True)
        if not hold:
            cache.release(block_table)
            return None
        cache.suspend(block_table)
        self._handles.add(block_table)
        return block_table

    def release(self, handles: Iterable[BlockTable], *, forget: bool = False) -> None:
        for block_table in handles:
            if self._cache and block_table in self._handles:  # a running call may bring one from before `clear`
                self._handles.remove(block_table)
                self._cache.release(block_table, forget=forget)
        self._free_if_empty()

    def evict(self) -> bool:
        """Drop the least recently used page that no handle holds. False if there is none."""
        evicted = self._cache is not None and self._cache.evict(held=False)
        self._free_if_empty()
        return evicted

    def clear(self) -> None:
        self._cache = None
        self._handles = set()

    def _free_if_empty(self) -> None:
        if not self.nbytes:
            self.clear()

    def _open(self, layers: Layers) -> PagedCache:
        planes = layers[0]
        k = planes[0]  # [tokens, kv_heads, head_dim]
        shape = PageShape(len(layers), len(planes), _CONFIG.tokens_per_block, k.shape[1], k.shape[2], k.dtype)
        self._cache = PagedCache(_CONFIG, shape, 0, k.device)
        self._room = int(free_bytes(k.device) * _SHARE_OF_FREE_MEMORY)
        self.limit(self._max_bytes, self._max_tokens)
        return self._cache
