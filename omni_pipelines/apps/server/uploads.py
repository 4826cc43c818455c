"""Receives a request's whole body before its route runs, so that a slow upload holds no place in the queue."""

from collections import deque

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope

from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.apps.server.patience import LEAST_BYTES_PER_SECOND, Patience
from omni_pipelines.apps.server.work_queue import WorkQueue


class Uploads:
    """All unfinished uploads together may hold as many bytes as a full queue. Only the event loop calls this."""

    def __init__(self, limits: ServerLimits, queue: WorkQueue) -> None:
        self._limits, self._queue = limits, queue
        self._held_bytes = 0

    async def received(self, scope: Scope, receive: Receive) -> Receive:
        """Waits for the body, and returns a `receive` that gives it again."""
        self._require_small(int(Headers(scope=scope).get("content-length", 0)))
        if scope["method"] == "POST":
            self._queue.require_room()
        messages = await self._body_messages(receive)

        async def receive_again() -> Message:
            return messages.popleft() if messages else await receive()

        return receive_again

    async def _body_messages(self, receive: Receive) -> deque[Message]:
        messages: deque[Message] = deque()
        patience = Patience(self._limits.idle_seconds)
        size = 0
        try:
            while True:
                message = await self._next_message(receive, patience)
                messages.append(message)
                length = len(message.get("body", b""))
                patience.credit(length)
                size += length
                self._held_bytes += length
                self._require_small(size)
                if not message.get("more_body"):
                    return messages
                self._require_room_to_go_on()
        finally:
            self._held_bytes -= size

    async def _next_message(self, receive: Receive, patience: Patience) -> Message:
        try:
            async with patience.waiting():
                message = await receive()
        except TimeoutError:
            pace = f"{self._limits.idle_seconds:g} seconds, or stayed below {LEAST_BYTES_PER_SECOND:,} bytes a second"
            raise ApiError(408, "timeout", f"The request's body stalled for {pace}.") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        return message

    def _require_small(self, size: int) -> None:
        most = self._limits.max_body_bytes
        if size > most:
            raise ApiError(413, "body_too_large", f"The request has more than this server's {most:,} bytes.")

    def _require_room_to_go_on(self) -> None:
        if self._queue.closed.is_set():
            raise InterruptedError
        if self._held_bytes > self._limits.queue_size * self._limits.max_body_bytes:
            raise ApiError(429, "queue_full", "Too many uploads are under way. Try again in a moment.")
