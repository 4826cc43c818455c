"""The pages of one kind of memory, and the order in which their blocks leave it."""

import heapq

from omni_pipelines.kv.tree import Block


class Tier:
    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._freed: list[int] = []  # a heap: taking the lowest page lets the storage grow on demand
        self._queues: dict[tuple[bool, int], dict[Block, None]] = {}  # by held and priority; the oldest first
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
        rank = self._queue_of[block] = rank_of(block)
        self._queues.setdefault(rank, {})[block] = None

    def dequeue(self, block: Block) -> None:
        if (rank := self._queue_of.pop(block, None)) is not None:
            del self._queues[rank][block]
            if not self._queues[rank]:
                del self._queues[rank]

    def victim(self) -> Block | None:
        """Of the blocks that are not locked: unheld before held, then by priority, then the least recently used."""
        return next(iter(self._queues[min(self._queues)])) if self._queues else None


def rank_of(block: Block) -> tuple[bool, int]:
    return block.holds > 0, block.priority
