"""A page manager together with the memory behind its pages."""

from collections.abc import Sequence
from functools import partial

import torch

from omni_pipelines.kv.config import V2_ONLY, KVCacheConfig
from omni_pipelines.kv.manager import BlockTable, PagedManager
from omni_pipelines.kv.storage import PageFile, PagePool, PageShape, copy_page
from omni_pipelines.spec.errors import ArgumentError


class PagedCache(PagedManager):
    """The K/V cache of both the sessions and the text engine.

    V1 is the same cache without sharing: it reuses no prefix, and a preempted request is recomputed.
    """

    def __init__(
        self, config: KVCacheConfig, shape: PageShape, pages: int, device: torch.device, *, is_v2: bool = True
    ) -> None:
        self.is_v2 = is_v2
        self.pool = PagePool(shape, pages, device)
        host_pages = config.host_cache_size // shape.nbytes
        tiers: list[PagePool | PageFile] = [self.pool, PagePool(shape, host_pages, torch.device("cpu"))]
        capacities = [pages, host_pages]
        if config.disk_cache_size:
            tiers.append(PageFile(shape, config.disk_cache_path))
            capacities.append(config.disk_cache_size // shape.nbytes)
        super().__init__(
            capacities,
            shape.tokens,
            copy=partial(copy_page, tiers),
            reuse=is_v2 and config.enable_block_reuse,
            partial_reuse=config.enable_partial_reuse,
            offload_min_priority=config.secondary_offload_min_priority,
        )

    def suspend(self, block_table: BlockTable) -> None:
        if self.is_v2:
            super().suspend(block_table)
        else:
            self.release(block_table)

    def resize(self, capacity: int) -> None:
        super().resize(capacity)
        self.pool.resize(capacity)

    def pages_of(self, block_table: BlockTable) -> Sequence[int]:
        """The sequence's pages in the pool, which grows to hold them."""
        pages = block_table.pages
        self.pool.ensure(max(pages) + 1)
        return pages


def uses_v2(config: KVCacheConfig, preferred: object) -> bool:
    """An explicit setting wins over the model's preference."""
    is_v2 = config.use_kv_cache_manager_v2
    if is_v2 == "auto":
        if preferred not in ("V1", "V2", None):
            raise ValueError(f"A model should prefer the KV cache manager 'V1', 'V2' or None (got {preferred!r}).")
        is_v2 = preferred == "V2"
    unused = config.model_fields_set & set(V2_ONLY)
    if not is_v2 and unused:
        raise ArgumentError("`{}` needs the V2 manager: set use_kv_cache_manager_v2=True.", min(unused))
    return is_v2


def quota_pages(config: KVCacheConfig, shape: PageShape, spare_bytes: int, default_fraction: float) -> int:
    """The pages that the device may hold: the smallest of the limits that the config gives."""
    limits = []
    if config.max_tokens:
        pages_for_max_tokens = -(-config.max_tokens // shape.tokens)  # rounded up
        limits.append(pages_for_max_tokens)
    if config.max_gpu_total_bytes:
        limits.append(config.max_gpu_total_bytes // shape.nbytes)
    # The default fraction applies only if no other limit is given.
    fraction = config.free_gpu_memory_fraction
    if not fraction:
        fraction = 1 if limits else default_fraction
    limits.append(int(spare_bytes * fraction) // shape.nbytes)
    if min(limits) < 1:
        raise ArgumentError("The quota from `kv_cache_config` is less than one page of {:,} bytes.", shape.nbytes)
    return min(limits)
