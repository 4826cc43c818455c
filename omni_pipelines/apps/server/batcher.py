"""Joins requests that wait with the same settings into one call.

Separate calls would share passes too, but each would still embed, guide and decode by itself.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, NamedTuple

Call = Callable[[list[Any]], Awaitable[list[Any]]]  # from some requests' items to their results
_GATHERING_SHARE = 0.1  # of a shared call's time, for which the next waits for its clients to ask again
_POLL_SECONDS = 0.002


class _Entry(NamedTuple):
    item: Any
    result: asyncio.Future[Any]  # It is cancelled if its request is.


class Batcher:
    """A request that comes alone starts at once. Only the event loop calls this."""

    def __init__(self) -> None:
        self._waiting: dict[Hashable, list[_Entry]] = {}
        self._tasks: set[asyncio.Task[None]] = set()  # The loop itself keeps only weak references.

    async def submit(self, key: Hashable, item: Any, call: Call, most: int) -> Any:
        """Items with equal keys may go to one another's `call`, at most so many at a time."""
        if key not in self._waiting:
            self._waiting[key] = []
            task = asyncio.create_task(self._drain(key, call, most))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.remove)
        entry = _Entry(item, asyncio.get_running_loop().create_future())
        self._waiting[key].append(entry)
        return await entry.result

    async def _drain(self, key: Hashable, call: Call, most: int) -> None:
        waiting = self._waiting[key]
        try:
            while group := waiting[:most]:
                del waiting[:most]
                started = time.monotonic()
                await _run(group, call)
                expected = min(most, len(group) + len(waiting))
                deadline = time.monotonic() + _GATHERING_SHARE * (time.monotonic() - started)
                while expected > 1 and len(waiting) < expected and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            del self._waiting[key]


async def _run(entries: list[_Entry], call: Call) -> None:
    """The call is cancelled once all of its requests are. If it fails, each tries again alone."""
    group = [entry for entry in entries if not entry.result.cancelled()]
    if not group:
        return
    running = asyncio.ensure_future(call([entry.item for entry in group]))

    def cancel_if_unwanted(_: object) -> None:
        if all(entry.result.cancelled() for entry in group) and not running.cancelling():
            running.cancel()

    for entry in group:
        entry.result.add_done_callback(cancel_if_unwanted)
    await asyncio.wait([running])
    if running.cancelled():
        return
    error = running.exception()
    for index, entry in enumerate(group):
        if entry.result.cancelled():
            continue
        if error is None:
            entry.result.set_result(running.result()[index])
        elif len(group) == 1:
            entry.result.set_exception(error)
        else:
            await _run([entry], call)
