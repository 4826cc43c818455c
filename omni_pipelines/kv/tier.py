"""The page allocator and the eviction order of one tier of memory: the device, the host or the disk."""

import heapq

from omni_pipelines.kv.tree import Block


class Tier:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._freed: list[int] = []  # a heap: taking the lowest page lets the storage grow on demand
        # The unlocked blocks, in one queue for each `rank_of`, with the least recently used first.
        self._queues: dict[tuple[bool, int], dict[Block, None]] = {}
        self._queue_of: dict[Block, tuple[bool, int]] = {}

    @property
    def locked(self) -> int:
        return self.used - len(self._queue_of)

    @property
    def unlocked(self) -> list[Block]:
        return list(self._queue_of)

    @property
    def held(self) -> int:
        return sum(len(queue) for (held, _), queue in self._queues.items() if held)

    def take(self) -> int:
        self.used += 1
        return heapq.heappop(self._freed) if self._freed else self.used - 1

    def give_back(self, page: int) -> None:
        self.used -= 1
        heapq.heappush(self._freed, page)

    def enqueue(self, block: Block) -> None:
        rank = rank_of(block)
        self._queue_of[block] = rank
        self._queues.setdefault(rank, {})[block] = None

    def dequeue(self, block: Block) -> None:
        rank = self._queue_of.pop(block, None)
        if rank is not None:
            del self._queues[rank][block]
            if not self._queues[rank]:
                del self._queues[rank]

    def victim(self) -> Block | None:
        """The next unlocked block to evict: unheld before held, then the lowest priority, then least recently used."""
        if not self._queues:
            return None
        lowest_rank = min(self._queues)
        return next(iter(self._queues[lowest_rank]))


def rank_of(block: Block) -> tuple[bool, int]:
    """Blocks of a lower rank are evicted first."""
    return block.holds > 0, block.priority
