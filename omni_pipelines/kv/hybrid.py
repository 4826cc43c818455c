"""The manager for hybrid models, in which some layers keep a recurrent state in place of K/V.

A sequence has one live state, in a slot that each forward pass updates in place. A state cannot be cut back to an
earlier token, so a prefix is reusable only up to a snapshot, which is a copy of the state at that position.

A snapshot is stored in ordinary pages, and hangs in the prefix tree below its prefix's last full page. So it shares
the quota, the tiers, the priorities and the salts of the K/V, and it is dropped with the K/V that it continues.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from omni_pipelines.kv.config import KVCacheStats
from omni_pipelines.kv.manager import BlockTable, PagedManager
from omni_pipelines.kv.tier import Tier
from omni_pipelines.kv.tree import Block

_MARK = -1  # It starts a snapshot's key, which therefore matches no tokens and sorts before all pages of K/V.


class Snapshot(Block):
    """Its own page has the K/V of the tokens after the last full page. Its children's pages have the state."""

    __slots__ = ()

    @property
    def tail(self) -> tuple[int, ...]:
        """The tokens after the last full page."""
        return self.tokens[1:]

    @property
    def blocks(self) -> list[Block]:
        return [self, *self.children]

    @property
    def state_pages(self) -> list[int]:
        return [block.place.page for block in self.children if block.place]


class ReusablePrefix(NamedTuple):
    path: list[Block]  # its full pages
    snapshot: Snapshot | None
    length: int


@dataclass(kw_only=True)
class HybridManager(PagedManager):
    num_slots: int
    pages_per_state: int
    max_snapshots: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.slots = Tier(self.num_slots)
        self.snapshots: dict[Block, None] = {}  # in all tiers, with the least recently used first

    @property
    def stats(self) -> KVCacheStats:
        return replace(super().stats, used_states=self.slots.used, snapshots=len(self.snapshots))

    def save_state(self, slot: int, pages: Sequence[int]) -> None:
        """Copy the state in a slot to pages on the device."""
        raise NotImplementedError

    def load_state(self, slot: int, pages: Sequence[int]) -> None:
        raise NotImplementedError

    def find_snapshot(self, salt: Hashable, tokens: Sequence[int]) -> ReusablePrefix:
        """The longest prefix of `tokens` that ends at a snapshot."""
        path, length = self.find(salt, tokens)
        for pages in range(length // self.page_size, 0, -1):
            start = pages * self.page_size
            rest = tuple(tokens[start : start + self.page_size])
            matches = [found for found in _snapshots_below(path[pages - 1]) if found.tail == rest[: len(found.tail)]]
            if matches:
                longest = matches[-1]  # They are sorted, and each is a prefix of the next.
                return ReusablePrefix(path[:pages], longest, start + len(longest.tail))
        return ReusablePrefix([], None, 0)

    def start(self, block_table: BlockTable, tokens: Sequence[int], reserve: int, align: int = 1) -> bool:
        """A suspended sequence keeps its slot. If it has lost K/V that its state has read, it starts again."""
        computed = block_table.length
        self._truncate_at_lost_block(block_table)
        if computed and block_table.length == computed:
            return self._resume(block_table, reserve)
        self.release(block_table)
        return self._start_from_snapshot(block_table, self.find_snapshot(block_table.salt, tokens), reserve)

    def _start_from_snapshot(self, block_table: BlockTable, prefix: ReusablePrefix, reserve: int) -> bool:
        path, snapshot, length = prefix
        saved = [] if snapshot is None else snapshot.blocks
        # The snapshot is on the device only while it is copied, so its pages may then serve the rest of `reserve`.
        while_copying = length + len(saved) * self.page_size
        if self.slots.used == self.slots.capacity:
            return False
        if not self._has_room(path, reserve) or not self._has_room([*path, *saved], while_copying):
            return False

        for block in saved:  # first, or onboarding the path could evict them
            self._lock(block, block_table.priority)
        self._start_on(block_table, path, length)
        self._onboard_all(saved)
        block_table.slot = self.slots.take()
        if snapshot is not None:
            self._restore(block_table, snapshot)
        self.reserve(block_table, reserve)
        self._counts.reused_tokens += length
        return True

    def _restore(self, block_table: BlockTable, snapshot: Snapshot) -> None:
        assert block_table.slot is not None
        self.load_state(block_table.slot, snapshot.state_pages)
        if snapshot.tail:
            self.reserve(block_table, block_table.length)
            self._copy_block(snapshot, block_table.blocks[-1])
        self._unlock_snapshot(snapshot)

    def plan_snapshots(self, block_table: BlockTable, tokens: Sequence[int], boundaries: Iterable[int]) -> None:
        """Choose where the prefill of `tokens` takes snapshots: at `boundaries`, and where it leaves a cached sequence.

        They lie at least a page apart. Computing fewer tokens again is cheaper than a snapshot and its forward pass.
        """
        block_table.snapshot_points = []
        if not self.reuse or self.max_snapshots == 0 or self.pages_per_state >= self.capacity:
            return
        previous = self.find_snapshot(block_table.salt, tokens).length
        for boundary in sorted([*boundaries, self._branch_point(block_table.salt, tokens)]):
            point = boundary if self.partial_reuse else boundary - boundary % self.page_size
            if block_table.length < point <= len(tokens) and point >= previous + self.page_size:
                block_table.snapshot_points.append(point)
                previous = point

    def _branch_point(self, salt: Hashable, tokens: Sequence[int]) -> int:
        """Where a cached sequence goes on with other tokens than these. 0 if there is none, or it merely ends."""
        path, length = self.find(salt, tokens)
        cached = sum(len(block.tokens) for block in path)
        goes_on = cached > length or (path and path[-1].children)
        return length if goes_on else 0

    def commit(self, block_table: BlockTable, tokens: Sequence[int], length: int, *, last: bool = False) -> None:
        """The sequence's state must be at `length` too. A forward pass must not go past its next snapshot point."""
        super().commit(block_table, tokens, length, last=last)
        if block_table.snapshot_points[:1] == [length]:
            del block_table.snapshot_points[0]
            self._take_snapshot(block_table, tokens[:length])

    def _take_snapshot(self, block_table: BlockTable, tokens: Sequence[int]) -> None:
        """It only saves work later, so it is left out if it would take a running or suspended sequence's pages."""
        assert block_table.slot is not None
        if self.find_snapshot(block_table.salt, tokens).length == len(tokens):  # Another sequence was here first.
            return
        available = self.capacity - self.in_use - self.tiers[0].held
        if available < 1 + self.pages_per_state or not self._stay_under_limit(block_table.priority):
            return

        full_pages = len(tokens) // self.page_size
        snapshot = Snapshot(self._device_page(), locks=1, priority=block_table.priority)
        for index in range(self.pages_per_state):
            snapshot.adopt(Block(self._device_page(), locks=1, priority=block_table.priority), (index,))
        block_table.blocks[full_pages - 1].adopt(snapshot, (_MARK, *tokens[full_pages * self.page_size :]))

        self.save_state(block_table.slot, snapshot.state_pages)
        if snapshot.tail:
            self._copy_block(block_table.blocks[full_pages], snapshot)
        self._unlock_snapshot(snapshot)

    def _stay_under_limit(self, priority: int) -> bool:
        """Make way for one more snapshot. False if there are `max_snapshots` already, all of a higher priority."""
        if self.max_snapshots is None or len(self.snapshots) < self.max_snapshots:
            return True
        victim = min(self.snapshots, key=attrgetter("priority"))
        if victim.priority > priority:
            return False
        self._counts.dropped += 1
        self._drop(victim)
        return True

    def release(self, block_table: BlockTable, *, forget: bool = False) -> None:
        super().release(block_table, forget=forget)
        block_table.snapshot_points = []
        if block_table.slot is not None:
            self.slots.give_back(block_table.slot)
            block_table.slot = None

    def _copy_block(self, source: Block, target: Block) -> None:
        assert source.place is not None and target.place is not None
        self.copy(source.place, target.place)

    def _unlock_snapshot(self, snapshot: Snapshot) -> None:
        """It becomes the most recently used one."""
        for block in snapshot.blocks:
            self._unlock(block)
        self.snapshots.pop(snapshot, None)
        self.snapshots[snapshot] = None

    def _drop(self, block: Block) -> None:
        """A part of a state is of no use, so a snapshot goes as a whole."""
        whole = block.parent if isinstance(block.parent, Snapshot) else block
        for lost in whole.subtree():
            self.snapshots.pop(lost, None)
        super()._drop(whole)


def _snapshots_below(block: Block) -> list[Snapshot]:
    marked = takewhile(lambda child: child.tokens[0] == _MARK, block.children)
    return [child for child in marked if isinstance(child, Snapshot)]
