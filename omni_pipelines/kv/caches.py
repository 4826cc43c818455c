"""What the engine runs on: a manager together with its memory, in either version."""

from collections.abc import Sequence
from functools import partial

import torch

from omni_pipelines.kv.config import V2_ONLY, KVCacheConfig, KVCacheStats
from omni_pipelines.kv.manager import Lease, PagedManager
from omni_pipelines.kv.storage import PageFile, PagePool, PageShape, copy_page


class PagedCache(PagedManager):
    """V2."""

    def __init__(self, config: KVCacheConfig, shape: PageShape, pages: int, device: torch.device) -> None:
        self.pool, host_pages = PagePool(shape, pages, device), config.host_cache_size // shape.nbytes
        tiers: list[PagePool | PageFile] = [self.pool, PagePool(shape, host_pages, torch.device("cpu"))]
        capacities = [pages, host_pages]
        if config.disk_cache_size:
            tiers.append(PageFile(shape, config.disk_cache_path))
            capacities.append(config.disk_cache_size // shape.nbytes)
        reuse = (config.enable_block_reuse, config.enable_partial_reuse)
        super().__init__(
            capacities, shape.tokens, partial(copy_page, tiers), *reuse, config.secondary_offload_min_priority
        )

    def resize(self, capacity: int) -> None:
        super().resize(capacity)
        self.pool.resize(capacity)

    def locate(self, lease: Lease) -> tuple[PagePool, Sequence[int]]:
        self.pool.ensure(max(pages := lease.pages) + 1)
        return self.pool, pages


class ContiguousCache:
    """V1: memory of its own for each request, and nothing shared. A suspended request is computed again."""

    def __init__(self, config: KVCacheConfig, shape: PageShape, pages: int, device: torch.device) -> None:
        self.shape, self.capacity, self.page_size, self.device = shape, pages, shape.tokens, device
        self.pools: dict[Lease, PagePool] = {}

    @property
    def in_use(self) -> int:
        return sum(pool.capacity for pool in self.pools.values())

    @property
    def stats(self) -> KVCacheStats:
        return KVCacheStats(free_pages=self.capacity - self.in_use, used_pages=self.in_use)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def start(self, lease: Lease, tokens: Sequence[int], reserve: int, align: int = 1) -> bool:
        if self.in_use + self.pages_for(reserve) > self.capacity:
            return False
        self.pools[lease] = PagePool(self.shape, self.pages_for(reserve), self.device)
        return True

    def reserve(self, lease: Lease, tokens: int) -> bool:
        missing = max(0, self.pages_for(tokens) - self.pools[lease].capacity)
        if missing and self.in_use + missing > self.capacity:
            return False
        self.pools[lease].capacity += missing
        return True

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, *, last: bool = False) -> None:
        lease.length = length

    def release(self, lease: Lease) -> None:
        self.pools.pop(lease, None)
        lease.length = 0

    suspend = release

    def locate(self, lease: Lease) -> tuple[PagePool, Sequence[int]]:
        pool = self.pools[lease]
        pool.ensure(pool.capacity)
        return pool, range(pool.capacity)


def cache_class(config: KVCacheConfig, preferred: object) -> type[PagedCache] | type[ContiguousCache]:
    """An explicit setting wins over the model's preference."""
    paged = config.use_kv_cache_manager_v2
    if paged == "auto":
        if preferred not in ("V1", "V2", None):
            raise ValueError(f"A model should prefer the KV cache manager 'V1', 'V2' or None (got {preferred!r}).")
        paged = preferred == "V2"
    if not paged and (unused := config.model_fields_set & set(V2_ONLY)):
        raise ValueError(f"`{min(unused)}` needs the V2 manager: set use_kv_cache_manager_v2=True.")
    return PagedCache if paged else ContiguousCache


def quota_pages(config: KVCacheConfig, shape: PageShape, spare_bytes: int, default_fraction: float) -> int:
    """Settled before a manager is built, whichever limits the config gives."""
    limits = [int(spare_bytes * (config.free_gpu_memory_fraction or default_fraction)) // shape.nbytes]
    if config.max_tokens or config.max_gpu_total_bytes:
        limits = limits if config.free_gpu_memory_fraction else [spare_bytes // shape.nbytes]
        limits += [-(-config.max_tokens // shape.tokens)] if config.max_tokens else []
        limits += [config.max_gpu_total_bytes // shape.nbytes] if config.max_gpu_total_bytes else []
    if min(limits) < 1:
        raise ValueError(f"The K/V cache's quota is less than one page of {shape.nbytes:,} bytes.")
    return min(limits)
