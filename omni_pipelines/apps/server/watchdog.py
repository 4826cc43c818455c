"""Closes the connections that stall where an ASGI app cannot see them.

uvicorn waits without end for a request's headers, and for a client to take the last bytes of a reply.
"""

import asyncio
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

_TICK_SECONDS = 0.25
_MOST_STALLED = 512  # half of the 1,024 files that a process may usually have open


class _Stall(NamedTuple):
    state: Hashable  # It changes whenever the client makes progress.
    seconds: float


class Watchdog:
    def __init__(self, connections: Collection[Any], idle_seconds: float) -> None:
        """`connections` is uvicorn's live set of protocol objects."""
        self._connections, self._idle_seconds = connections, idle_seconds
        self._stalls: dict[Any, _Stall] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)  # Ticks are counted, so a busy server does not blame its clients.
            self._tick()

    def close_all_but_the_working(self) -> None:
        """Spares only the requests that wait for the server, and not for their clients."""
        for connection in list(self._connections):
            cycle = getattr(connection, "cycle", None)
            if cycle is None or cycle.more_body or _state_of_waiting(connection) is not None:
                connection.transport.abort()

    def _tick(self) -> None:
        earlier, self._stalls = self._stalls, {}
        for connection in self._connections:
            state = _state_of_waiting(connection)
            if state is None:
                continue
            stall = earlier.get(connection)
            has_stood_still = stall is not None and stall.state == state
            seconds = earlier[connection].seconds + _TICK_SECONDS if has_stood_still else 0
            self._stalls[connection] = _Stall(state, seconds)

        newest_first = sorted(self._stalls, key=lambda connection: self._stalls[connection].seconds)
        for rank, connection in enumerate(newest_first):
            if self._stalls[connection].seconds >= self._idle_seconds or rank >= _MOST_STALLED:
                connection.transport.abort()


def _state_of_waiting(connection: Any) -> Hashable | None:
    """None unless the connection waits for its client to send headers, or to read."""
    unsent_bytes = connection.transport.get_write_buffer_size()
    if not hasattr(connection, "cycle"):  # A websocket may be silent for as long as it answers pings.
        return unsent_bytes or None
    cycle = connection.cycle  # the latest request whose headers are complete
    is_between_requests = cycle is None or cycle.response_complete
    if unsent_bytes or is_between_requests:
        return cycle, unsent_bytes
    return None
