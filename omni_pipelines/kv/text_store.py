"""Where the generator's text K/V lives between calls: the text engine's paged manager, grown on demand."""

from collections.abc import Hashable, Iterable

from omni_models.cosmos3.inputs import Layers, Text
from omni_models.runtime.memory import free_bytes
from omni_pipelines.kv.caches import PagedCache
from omni_pipelines.kv.config import KVCacheConfig
from omni_pipelines.kv.manager import Lease
from omni_pipelines.kv.storage import PageShape

_CONFIG = KVCacheConfig()
_SHARE_OF_FREE_MEMORY = 0.5


class TextStore:
    """For one set of weights. The session manager holds the lock."""

    def __init__(self) -> None:
        self._cache: PagedCache | None = None  # shaped after the first text that comes
        self._handles: set[Lease] = set()
        self._max_bytes = self._max_tokens = self._room = 0

    @property
    def nbytes(self) -> int:
        return self._cache.tiers[0].used * self._cache.pool.shape.nbytes if self._cache else 0

    def limit(self, max_bytes: int, max_tokens: int) -> None:
        self._max_bytes, self._max_tokens = max_bytes, max_tokens
        if cache := self._cache:
            pages = min(int(min(max_bytes, self._room)) // cache.pool.shape.nbytes, cache.pages_for(max_tokens))
            cache.resize(pages)

    def get(self, text: Text, salt: Hashable) -> Layers | None:
        """A copy of the K/V of the text, or of its longest known start.

        Less than a page is not worth it, and would make a short prompt's bits depend on the prompts before it.
        """
        if (cache := self._cache) is None:
            return None
        blocks, length = cache.find(salt, text)
        if length < min(len(text), cache.page_size):
            return None
        return cache.pool.gather(Lease(blocks=blocks).pages, length)

    def put(self, text: Text, salt: Hashable, layers: Layers, *, hold: bool) -> Lease | None:
        """As much of its start as fits. With `hold` it may push out what others hold, and a handle comes back."""
        cache = self._cache or self._open(layers)
        lease = Lease(salt)
        if not cache.attach(lease, text):
            room = cache.capacity - (0 if hold else cache.tiers[0].held)
            length = min(len(text), max(0, room) * cache.page_size)
            if not length or not cache.start(lease, text[:length], length, align=cache.page_size):
                return None
            first_new = lease.shared * cache.page_size
            cache.pool.scatter(cache.pages_of(lease), layers, first_new, length)
            cache.commit(lease, text, length, last=True)
        if not hold:
            cache.release(lease)
            return None
        cache.suspend(lease)
        self._handles.add(lease)
        return lease

    def release(self, handles: Iterable[Lease], *, forget: bool = False) -> None:
        for lease in handles:
            if self._cache and lease in self._handles:  # a running call may bring one from before `clear`
                self._handles.remove(lease)
                self._cache.release(lease, forget=forget)
        self._free_if_empty()

    def evict(self) -> bool:
        """Drop the least recently used page that no handle holds. False if there is none."""
        evicted = self._cache is not None and self._cache.evict(held=False)
        self._free_if_empty()
        return evicted

    def clear(self) -> None:
        self._cache, self._handles = None, set()

    def _free_if_empty(self) -> None:
        if not self.nbytes:
            self.clear()

    def _open(self, layers: Layers) -> PagedCache:
        planes, k = layers[0], layers[0][0]
        shape = PageShape(len(layers), len(planes), _CONFIG.tokens_per_block, k.shape[1], k.shape[2], k.dtype)
        self._cache = PagedCache(_CONFIG, shape, 0, k.device)
        self._room = int(free_bytes(k.device) * _SHARE_OF_FREE_MEMORY)
        self.limit(self._max_bytes, self._max_tokens)
        return self._cache
