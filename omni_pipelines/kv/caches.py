"""A page manager together with the memory behind its pages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from omni_pipelines.kv.config import V2_ONLY, KVCacheConfig
from omni_pipelines.kv.hybrid import HybridManager
from omni_pipelines.kv.manager import BlockTable, PagedManager
from omni_pipelines.kv.state_pool import StatePool, StateShape
from omni_pipelines.kv.storage import PageFile, PagePool, PageShape, copy_page
from omni_pipelines.spec.errors import ArgumentError


class PagedCache(PagedManager):
    """The K/V cache of both the sessions and the text engine.

    V1 is the same cache without sharing: it reuses no prefix, and a preempted request is recomputed.
    """

    def __init__(
        self,
        config: KVCacheConfig,
        shape: PageShape,
        pages: int,
        device: torch.device,
        *,
        is_v2: bool = True,
        **options: Any,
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
            **options,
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


class HybridCache(PagedCache, HybridManager):
    """The text engine's cache for a model with recurrent layers."""

    def __init__(self, config: KVCacheConfig, shape: PageShape, pages: int, states: StatePool, *, is_v2: bool) -> None:
        self.states = states
        pages_per_state = states.shape.pages(shape)
        snapshot_bytes = (1 + pages_per_state) * shape.nbytes
        limit = config.max_snapshot_bytes
        super().__init__(
            config,
            shape,
            pages,
            states.device,
            is_v2=is_v2,
            num_slots=states.capacity,
            pages_per_state=pages_per_state,
            max_snapshots=None if limit is None else limit // snapshot_bytes,
        )

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        self.states.save(self.pool, slot, pages)

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        self.states.load(self.pool, slot, pages)

    def slot_of(self, block_table: BlockTable) -> int:
        """The sequence's slot in the pool of states, which grows to hold it."""
        assert block_table.slot is not None
        self.states.ensure(block_table.slot + 1)
        return block_table.slot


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


def quota_bytes(config: KVCacheConfig, spare_bytes: int, default_fraction: float) -> int:
    """The bytes that the device may hold. The default fraction applies only if the config gives no limit at all."""
    fraction = config.free_gpu_memory_fraction
    if not fraction:
        fraction = 1 if config.max_tokens or config.max_gpu_total_bytes else default_fraction
    share = int(spare_bytes * fraction)
    return min(share, config.max_gpu_total_bytes or share)


def quota_pages(config: KVCacheConfig, shape: PageShape, nbytes: int) -> int:
    """The pages that fit in `nbytes`, and no more than `max_tokens` needs."""
    pages = nbytes // shape.nbytes
    if config.max_tokens:
        pages_for_max_tokens = -(-config.max_tokens // shape.tokens)  # rounded up
        pages = min(pages, pages_for_max_tokens)
    if pages < 1:
        raise ArgumentError("The quota from `kv_cache_config` is less than one page of {:,} bytes.", shape.nbytes)
    return pages


def quota_slots(page: PageShape, state: StateShape, nbytes: int, max_batch_size: int) -> int:
    """The live states that `nbytes` may hold: one for each request of a batch, if that leaves half for the pages."""
    if nbytes < state.nbytes + page.nbytes:
        raise ArgumentError(
            "The quota from `kv_cache_config` is {:,} bytes, but a request needs {:,} for its recurrent state and "
            "{:,} for each page.",
            max(0, nbytes),
            state.nbytes,
            page.nbytes,
        )
    room = min(nbytes // 2, nbytes - page.nbytes)
    return max(1, min(room // state.nbytes, max_batch_size))
