"""KV cache manager V2: shared pages under a prefix tree, over tiers of memory. Its owner holds the lock."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from omni_pipelines.kv.config import DEFAULT_PRIORITY, KVCacheStats
from omni_pipelines.kv.tier import Tier, rank_of
from omni_pipelines.kv.tree import Block, Place


@dataclass(eq=False)
class Lease:
    """One sequence's blocks. The first `shared` are a path in the tree, and the first `length` tokens are final."""

    salt: Hashable = None
    priority: int = DEFAULT_PRIORITY
    blocks: list[Block] = field(default_factory=list)
    shared: int = 0
    length: int = 0
    running: bool = False

    @property
    def pages(self) -> list[int]:
        """Ask anew for each pass: a commit or a resume may change them."""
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
        self.roots: dict[Hashable, Block] = {}  # only equal salts share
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
        pages = {"free_pages": device.capacity - device.used, "cached_pages": device.used - device.locked}
        lower = sum(tier.used for tier in self.tiers[1:])
        return replace(self._counts, **pages, used_pages=device.locked, offloaded_pages=lower)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def find(self, salt: Hashable, tokens: Sequence[int], align: int = 1) -> tuple[list[Block], int]:
        """The blocks with the longest known start of `tokens`, and its length, a multiple of `align`."""
        path: list[Block] = []
        node, length = self.roots.get(salt), 0
        while node is not None and length == len(path) * self.page_size:
            node, matched = node.closest_child(tuple(tokens[length : length + self.page_size]))
            matched -= matched % (align if self.partial_reuse else self.page_size)
            if node is None or not matched:
                break
            path.append(node)
            length += matched
        return path, length

    def attach(self, lease: Lease, tokens: Sequence[int]) -> bool:
        """Start a lease that will only read, if all of `tokens` is on the device."""
        path, length = self.find(lease.salt, tokens)
        if length < len(tokens) or any(block.place and block.place.tier for block in path):
            return False
        for block in path:
            self._update(block, locks=1, priority=lease.priority)
        lease.blocks, lease.shared, lease.length, lease.running = path, len(path), length, True
        return True

    def start(self, lease: Lease, tokens: Sequence[int], reserve: int, align: int = 1) -> bool:
        """Start or resume a lease with room for `reserve` tokens, reusing what it can of `tokens`. False if no room.

        Afterwards `lease.length` says how much need not be computed: a multiple of `align`.
        """
        kept = next((n for n, block in enumerate(lease.blocks) if block.place is None), len(lease.blocks))
        self._cut(lease, kept)
        resumed = bool(lease.blocks)
        path, length = (lease.blocks, 0) if resumed else self.find(lease.salt, tokens, align)
        partial = path.pop() if length % self.page_size else None  # to copy, since the lease will write behind it
        needed = max(self.pages_for(reserve), len(path)) - sum(block.locks > 0 for block in path)
        if self.in_use + needed > self.capacity:
            return False
        for block in path:  # all of them first, or fetching one could push out the next
            self._update(block, locks=1, holds=-resumed, priority=lease.priority)
        for block in path:
            self._fetch(block)
        lease.blocks, lease.running = path, True
        if not resumed:
            lease.shared, lease.length = len(path), len(path) * self.page_size
        if partial is not None:
            self._update(partial, holds=1)
        self.reserve(lease, reserve)
        if partial is not None:
            self._update(partial, holds=-1)
            if partial.place and (target := lease.blocks[lease.shared].place):  # a full pool may have dropped it
                self.copy(partial.place, target)
                lease.length = length
                self._counts.partial_reuses += 1
        if not resumed:
            self._counts.reused_tokens += lease.length
            self._counts.missed_tokens += len(tokens) - lease.length
        return True

    def reserve(self, lease: Lease, tokens: int) -> bool:
        missing = self.pages_for(tokens) - len(lease.blocks)
        if self.in_use + missing > self.capacity:
            return False
        for _ in range(missing):
            lease.blocks.append(Block(self._device_page(), locks=1, priority=lease.priority))
            self._counts.allocated_pages += 1
        return True

    def commit(self, lease: Lease, tokens: Sequence[int], length: int, *, last: bool = False) -> None:
        """The K/V of `tokens[:length]` is final, so its whole pages are shared. With `last`, a part-filled one too."""
        lease.length, size = length, self.page_size
        shareable = self.pages_for(length) if last and self.partial_reuse else length // size
        for index in range(lease.shared, shareable if self.reuse else 0):
            own, chunk = lease.blocks[index], tuple(tokens[index * size : min(length, (index + 1) * size)])
            parent = lease.blocks[index - 1] if index else self.roots.setdefault(lease.salt, Block())
            twin, matched = parent.closest_child(chunk)
            if twin is None or matched < len(chunk):
                parent.adopt(own, chunk)
            else:  # another lease came first
                self._update(twin, locks=1, priority=lease.priority)
                if twin.place and twin.place.tier and len(twin.tokens) == len(chunk):
                    twin.place, own.place = own.place, twin.place
                self._drop(own)
                self._fetch(twin)
                lease.blocks[index] = twin
            lease.shared = index + 1

    def suspend(self, lease: Lease) -> None:
        """Its pages may now move down a tier. Where there is none they can be lost, and `start` says what is left."""
        for block in reversed(lease.blocks):  # so that a child leaves before its parent
            self._update(block, locks=-1, holds=1)
        lease.running = False

    def release(self, lease: Lease, *, forget: bool = False) -> None:
        """Shared blocks stay for others to reuse. With `forget`, only those that something else needs."""
        blocks = list(lease.blocks)
        self._cut(lease, 0)
        for block in reversed(blocks) if forget else ():
            if not (block.children or block.locks or block.holds):
                self._drop(block)
        lease.running = False

    def evict(self, *, held: bool) -> bool:
        """Free a device page of a cached block, or with `held` of any that is not locked."""
        victim = self.tiers[0].victim()
        if victim is None or (victim.holds and not held):
            return False
        self._push_down(victim)
        return True

    def resize(self, capacity: int) -> None:
        """While no lease runs. What stays moves to the pages below `capacity`."""
        device = self.tiers[0]
        while device.used > capacity and self.evict(held=True):
            pass
        for block in device.unlocked:
            if block.place is not None and block.place.page >= capacity:
                self.copy(block.place, target := Place(0, device.take()))
                device.give_back(block.place.page)
                block.place = target
        device.capacity = capacity

    def _cut(self, lease: Lease, kept: int) -> None:
        for block in reversed(lease.blocks[kept:]):
            self._update(block, locks=-lease.running, holds=-(not lease.running))
            if block.parent is None:
                self._drop(block)
        del lease.blocks[kept:]
        lease.shared, lease.length = min(lease.shared, kept), min(lease.length, kept * self.page_size)

    def _update(self, block: Block, *, locks: int = 0, holds: int = 0, priority: int = 0) -> None:
        """Also makes it the most recently used."""
        block.locks, block.holds = block.locks + locks, block.holds + holds
        block.priority = max(block.priority, priority)
        if block.place is not None:
            self.tiers[block.place.tier].dequeue(block)
            if not block.locks:
                self.tiers[block.place.tier].enqueue(block)

    def _device_page(self) -> Place:
        while self.tiers[0].used >= self.capacity and self.evict(held=True):
            pass
        return Place(0, self.tiers[0].take())

    def _fetch(self, block: Block) -> None:
        if block.place is not None and block.place.tier:
            self._move(block, self._device_page())
            self._counts.onboarded += 1

    def _push_down(self, block: Block) -> None:
        """To the next tier that has room or a block of no more worth, or else out of the cache."""
        assert block.place is not None
        worth_keeping = block.holds or block.priority >= self.offload_min_priority
        for index in range(block.place.tier + 1, len(self.tiers) if worth_keeping else 0):
            tier = self.tiers[index]
            if tier.used >= tier.capacity and (victim := tier.victim()) and rank_of(victim) <= rank_of(block):
                self._push_down(victim)
            if block.place is None:  # the victim was its ancestor
                return
            if tier.used < tier.capacity:
                self._move(block, Place(index, tier.take()))
                tier.enqueue(block)
                self._counts.offloaded += 1
                return
        self._counts.dropped += 1
        self._drop(block)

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
        """With all that follows it, which nothing could reach any more."""
        parent = block.parent
        block.detach()
        for lost in list(block.subtree()):
            self._free(lost)
            lost.parent, lost.children = None, []
        if parent is not None and parent.place is None and not parent.children:
            self.roots = {salt: root for salt, root in self.roots.items() if root is not parent}
