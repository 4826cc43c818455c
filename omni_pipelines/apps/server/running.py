"""Runs the app under uvicorn, and ends it cleanly."""

import socket
from typing import Any

import uvicorn

_CLOSING_SECONDS = 600  # Work that was told to stop ends at its next step, which may be a long one.


class Server(uvicorn.Server):
    """After SIGTERM, running requests have `grace_seconds` to finish. Then they fail with 503."""

    def __init__(self, app: Any, grace_seconds: float) -> None:
        self.service, self.grace_seconds = app.state.service, grace_seconds
        most_bytes = self.service.limits.max_body_bytes
        super().__init__(uvicorn.Config(app, ws_max_size=most_bytes, timeout_graceful_shutdown=_CLOSING_SECONDS))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.close_after(self.grace_seconds)
        await super().shutdown(sockets)
