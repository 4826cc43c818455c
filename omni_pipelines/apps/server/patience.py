"""How long the server waits for a client that sends a body or reads a reply."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

LEAST_BYTES_PER_SECOND = 16 * 1024
_RESERVE = 5  # times `idle_seconds`, for which a client may stay below that rate


class Patience:
    """A limit on stalls alone would let one byte now and then hold a request open for ever.

    So waiting also draws on a reserve of time, which the bytes that arrive fill up again.
    """

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._reserve = _RESERVE * idle_seconds

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` when the client has stalled, or has used up the reserve."""
        started = time.monotonic()
        # Python 3.11's `wait_for` loses a cancellation that comes as the wait ends, and the work would go on.
        async with asyncio.timeout(min(self._idle_seconds, self._reserve)):
            yield
        self._reserve -= time.monotonic() - started

    def credit(self, moved_bytes: int) -> None:
        refilled = self._reserve + moved_bytes / LEAST_BYTES_PER_SECOND
        self._reserve = min(refilled, _RESERVE * self._idle_seconds)
