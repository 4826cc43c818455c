"""KV cache manager V2: pages shared through a prefix tree, over tiers of memory. The caller must hold a lock.

A running sequence locks its blocks, which keeps them on the device. A suspended (preempted) one only holds them: they
may be offloaded, but are evicted last. Any other block in the tree is cached for reuse.
"""

import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from omni_pipelines.kv.config import DEFAULT_PRIORITY, KVCacheStats
from omni_pipelines.kv.tier import Tier, rank_of
from omni_pipelines.kv.tree import Block, Place


@dataclass(eq=False)
class BlockTable:
    """The blocks that hold one sequence's K/V, in order."""

    salt: Hashable = None
    priority: int = DEFAULT_PRIORITY
    blocks: list[Block] = field(default_factory=list)
    shared: int = 0  # This many leading blocks are a path in the prefix tree.
    length: int = 0  # This many leading tokens have their final K/V.
    running: bool = False
    slot: int | None = None  # of a hybrid model's recurrent state, which has read `length` tokens
    snapshot_points: list[int] = field(default_factory=list)  # the lengths at which that is still to be saved

    @property
    def pages(self) -> list[int]:
        """The page numbers. Read them again for each forward pass, because a commit or a resume may change them."""
        return [block.place.page for block in self.blocks if block.place]


@dataclass
class PagedManager:
    capacities: Sequence[int]  # pages on the device, then in each lower tier
    page_size: int
    copy: Callable[[Place, Place], None]
    reuse: bool = True
    partial_reuse: bool = True
    offload_min_priority: int = DEFAULT_PRIORITY

    def __post_init__(self) -> None:
        self.tiers = list(map(Tier, self.capacities))
        self.roots: dict[Hashable, Block] = {}  # one prefix tree for each salt
        self._counts = KVCacheStats()

    @property
    def capacity(self) -> int:
        return self.tiers[0].capacity

    @property
    def in_use(self) -> int:
        return self.tiers[0].locked

    @property
    def stats(self) -> KVCacheStats:
        device = self.tiers[0]
        return replace(
            self._counts,
            free_pages=device.capacity - device.used,
            cached_pages=device.used - device.locked,
            used_pages=device.locked,
            offloaded_pages=sum(tier.used for tier in self.tiers[1:]),
        )

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def find(self, salt: Hashable, tokens: Sequence[int], align: int = 1) -> tuple[list[Block], int]:
        """The blocks of the longest cached prefix of `tokens`, and its length, a multiple of `align`."""
        granularity = align if self.partial_reuse else self.page_size
        path: list[Block] = []
        length = 0
        node = self.roots.get(salt)
        while node is not None and length == len(path) * self.page_size:  # A partly matched page ends the prefix.
            chunk = tuple(tokens[length : length + self.page_size])
            node, matched = node.closest_child(chunk)
            matched -= matched % granularity
            if node is None or not matched:
                break
            path.append(node)
            length += matched
        return path, length

    def attach(self, block_table: BlockTable, tokens: Sequence[int]) -> bool:
        """Start a read-only sequence. False unless all of `tokens` is cached on the device."""
        path, length = self.find(block_table.salt, tokens)
        if length < len(tokens) or any(block.is_offloaded for block in path):
            return False
        self._start_on(block_table, path, length)
        return True

    def start(self, block_table: BlockTable, tokens: Sequence[int], reserve: int, align: int = 1) -> bool:
        """Start or resume a sequence with room for `reserve` tokens, reusing a prefix of `tokens`. False if no room.

        Afterwards `block_table.length` is the number of tokens that need no prefill, a multiple of `align`.
        """
        self._truncate_at_lost_block(block_table)
        if block_table.blocks:
            return self._resume(block_table, reserve)
        return self._start_from_prefix(block_table, tokens, reserve, align)

    def _resume(self, block_table: BlockTable, reserve: int) -> bool:
        if not self._has_room(block_table.blocks, reserve):
            return False
        for block in block_table.blocks:
            self._lock(block, block_table.priority)
            self._unhold(block)
        self._onboard_all(block_table.blocks)
        block_table.running = True
        self.reserve(block_table, reserve)
        return True

    def _start_from_prefix(self, block_table: BlockTable, tokens: Sequence[int], reserve: int, align: int) -> bool:
        path, length = self.find(block_table.salt, tokens, align)
        # A partly matched block is copied instead of shared, because the sequence will write after the match.
        partial = path.pop() if length % self.page_size else None
        if not self._has_room(path, reserve):
            return False

        self._start_on(block_table, path, len(path) * self.page_size)
        if partial is None:
            self.reserve(block_table, reserve)
        else:
            self._hold(partial)  # so that it is evicted last while the new pages are allocated
            self.reserve(block_table, reserve)
            self._unhold(partial)
            self._copy_partial(block_table, partial, length)

        self._counts.reused_tokens += block_table.length
        return True

    def _start_on(self, block_table: BlockTable, path: list[Block], length: int) -> None:
        """Make a path of the prefix tree the start of a running sequence."""
        for block in path:
            self._lock(block, block_table.priority)
        self._onboard_all(path)
        block_table.blocks = path
        block_table.shared = len(path)
        block_table.length = length
        block_table.running = True

    def _has_room(self, blocks: Sequence[Block], reserve: int) -> bool:
        """Whether a sequence that starts with `blocks` fits on the device with `reserve` tokens."""
        pages = max(self.pages_for(reserve), len(blocks))
        already_locked = sum(1 for block in blocks if block.locks > 0)
        return self.in_use + pages - already_locked <= self.capacity

    def _copy_partial(self, block_table: BlockTable, partial: Block, length: int) -> None:
        """Copy a partly matched block into the sequence's first private page, which extends its prefix to `length`."""
        if partial.place is None:  # A full pool has evicted it.
            return
        target = block_table.blocks[block_table.shared].place
        if target is not None:
            self.copy(partial.place, target)
            block_table.length = length

    def reserve(self, block_table: BlockTable, tokens: int) -> bool:
        """Allocate pages until the sequence has room for `tokens` tokens. False if they do not fit."""
        missing = self.pages_for(tokens) - len(block_table.blocks)
        if self.in_use + missing > self.capacity:
            return False
        for _ in range(missing):
            block_table.blocks.append(Block(self._device_page(), locks=1, priority=block_table.priority))
        return True

    def commit(self, block_table: BlockTable, tokens: Sequence[int], length: int, *, last: bool = False) -> None:
        """Mark the K/V of `tokens[:length]` as final and share its full pages. With `last`, share a partial one too."""
        block_table.length = length
        if not self.reuse:
            return
        size = self.page_size
        shareable = length // size
        if last and self.partial_reuse:
            shareable = self.pages_for(length)
        for index in range(block_table.shared, shareable):
            end = min(length, (index + 1) * size)
            self._share(block_table, index, tuple(tokens[index * size : end]))
            block_table.shared = index + 1

    def _share(self, block_table: BlockTable, index: int, chunk: tuple[int, ...]) -> None:
        """Insert the sequence's block into the prefix tree, or replace it with one there that has the same tokens."""
        own = block_table.blocks[index]
        parent = block_table.blocks[index - 1] if index else self.roots.setdefault(block_table.salt, Block())
        existing, matched = parent.closest_child(chunk)
        if existing is None or matched < len(chunk):
            parent.adopt(own, chunk)
            return

        # Another sequence committed these tokens first.
        self._lock(existing, block_table.priority)
        if existing.is_offloaded and len(existing.tokens) == len(chunk):
            existing.place, own.place = own.place, existing.place  # Taking over our device page saves a copy.
        self._drop(own)
        self._onboard(existing)
        block_table.blocks[index] = existing

    def suspend(self, block_table: BlockTable) -> None:
        """Preempt a sequence. Its pages may be offloaded, or lost if no tier takes them. `start` finds what is left."""
        for block in reversed(block_table.blocks):  # so that a child is evicted before its parent
            self._hold(block)
            self._unlock(block)
        block_table.running = False

    def release(self, block_table: BlockTable, *, forget: bool = False) -> None:
        """End a sequence. Its shared blocks stay cached. With `forget`, only those that something else needs stay."""
        blocks = list(block_table.blocks)
        self._truncate(block_table, 0)
        if forget:
            for block in reversed(blocks):
                if not (block.children or block.locks or block.holds):
                    self._drop(block)
        block_table.running = False

    def evict(self, *, held: bool) -> bool:
        """Evict one cached block from the device. With `held`, a suspended sequence's block may be evicted too."""
        victim = self.tiers[0].victim()
        if victim is None or (victim.holds and not held):
            return False
        self._push_down(victim)
        return True

    def resize(self, capacity: int) -> None:
        """Set the device's capacity, and move the remaining blocks to pages below it. No sequence may be running."""
        device = self.tiers[0]
        while device.used > capacity and self.evict(held=True):
            pass
        for block in device.unlocked:
            if block.place is not None and block.place.page >= capacity:
                target = Place(0, device.take())
                self.copy(block.place, target)
                device.give_back(block.place.page)
                block.place = target
        device.capacity = capacity

    def _truncate_at_lost_block(self, block_table: BlockTable) -> None:
        """A suspended sequence may have lost blocks to eviction. Only those before the first lost one are usable."""
        kept = 0
        for block in block_table.blocks:
            if block.place is None:
                break
            kept += 1
        self._truncate(block_table, kept)

    def _truncate(self, block_table: BlockTable, kept: int) -> None:
        """Release all of the sequence's blocks after the first `kept`."""
        for block in reversed(block_table.blocks[kept:]):
            if block_table.running:
                self._unlock(block)
            else:
                self._unhold(block)
            if block.parent is None:  # It is not in the tree, so nothing can reuse it.
                self._drop(block)
        del block_table.blocks[kept:]
        block_table.shared = min(block_table.shared, kept)
        block_table.length = min(block_table.length, kept * self.page_size)

    def _lock(self, block: Block, priority: int) -> None:
        block.locks += 1
        block.priority = max(block.priority, priority)
        self._touch(block)

    def _unlock(self, block: Block) -> None:
        block.locks -= 1
        self._touch(block)

    def _hold(self, block: Block) -> None:
        block.holds += 1
        self._touch(block)

    def _unhold(self, block: Block) -> None:
        block.holds -= 1
        self._touch(block)

    def _touch(self, block: Block) -> None:
        """Make it the most recently used block of its eviction queue. A locked block is in no queue."""
        if block.place is None:
            return
        tier = self.tiers[block.place.tier]
        tier.dequeue(block)
        if not block.locks:
            tier.enqueue(block)

    def _device_page(self) -> Place:
        while self.tiers[0].used >= self.capacity and self.evict(held=True):
            pass
        return Place(0, self.tiers[0].take())

    def _onboard_all(self, blocks: Sequence[Block]) -> None:
        """The blocks must all be locked first, or onboarding one could evict the next."""
        for block in blocks:
            self._onboard(block)

    def _onboard(self, block: Block) -> None:
        """Bring an offloaded block back to the device."""
        if block.is_offloaded:
            self._move(block, self._device_page())
            self._counts.onboarded += 1

    def _push_down(self, block: Block) -> None:
        """Evict a block from its tier: offload it if it is worth keeping, and otherwise drop it.

        It goes to the first lower tier that has room, or that can evict a block of no higher rank.
        """
        assert block.place is not None
        worth_keeping = block.holds or block.priority >= self.offload_min_priority
        lower_tiers = range(block.place.tier + 1, len(self.tiers)) if worth_keeping else ()
        for index in lower_tiers:
            tier = self.tiers[index]
            if tier.used >= tier.capacity:
                victim = tier.victim()
                if victim is not None and rank_of(victim) <= rank_of(block):
                    self._push_down(victim)
            if block.place is None:  # The victim was its ancestor, so it was dropped too.
                return
            if tier.used < tier.capacity and self._offload(block, index):
                return
        self._counts.dropped += 1
        self._drop(block)

    def _offload(self, block: Block, index: int) -> bool:
        """False if the disk is full. Its tier then keeps the size that it has reached."""
        tier = self.tiers[index]
        target = Place(index, tier.take())
        try:
            self._move(block, target)
        except OSError as error:
            tier.give_back(target.page)
            tier.capacity = tier.used
            warnings.warn(
                f"The K/V cache's disk tier cannot grow ({error.strerror}), so it stays smaller.", stacklevel=1
            )
            return False
        tier.enqueue(block)
        self._counts.offloaded += 1
        return True

    def _move(self, block: Block, target: Place) -> None:
        assert block.place is not None
        self.copy(block.place, target)
        self._free(block)
        block.place = target

    def _free(self, block: Block) -> None:
        if block.place is not None:
            self.tiers[block.place.tier].dequeue(block)
            self.tiers[block.place.tier].give_back(block.place.page)
            block.place = None

    def _drop(self, block: Block) -> None:
        """Remove a block from the cache, with its descendants, which no lookup could reach any more."""
        parent = block.parent
        block.detach()
        for lost in list(block.subtree()):
            self._free(lost)
            lost.parent = None
            lost.children = []
        if parent is not None and parent.place is None and not parent.children:  # an empty root
            self.roots = {salt: root for salt, root in self.roots.items() if root is not parent}
