"""A reply that is sent in pieces."""

from collections.abc import Mapping
from contextlib import AsyncExitStack

from starlette.responses import ContentStream, StreamingResponse
from starlette.types import Receive, Scope, Send


class HeldStream(StreamingResponse):
    """`held` has what the pieces come from. It is closed when the last one is sent, or the client has left."""

    def __init__(self, pieces: ContentStream, held: AsyncExitStack, headers: Mapping[str, str]) -> None:
        super().__init__(pieces, headers=headers)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)
