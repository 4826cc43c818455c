"""Runs the app under uvicorn, and ends it cleanly."""

import asyncio
import copy
import logging
import socket
from typing import Any

import uvicorn
from uvicorn.config import LOG_LEVELS, LOGGING_CONFIG

from omni_pipelines.apps.server.errors import LOG
from omni_pipelines.apps.server.watchdog import Watchdog

_CLOSING_SECONDS = 600  # Work that was told to stop ends at its next step, which may be a long one.
_LAST_REPLY_SECONDS = 1  # for a client to take its 503


class Server(uvicorn.Server):
    """After SIGTERM, running requests have `grace_seconds` to finish. Then they fail with 503."""

    def __init__(self, app: Any, grace_seconds: float, log_level: str = "info") -> None:
        self.service, self.grace_seconds = app.state.service, grace_seconds
        limits = self.service.limits
        config = uvicorn.Config(
            app,
            ws_max_size=limits.max_body_bytes,
            ws_per_message_deflate=False,  # A few compressed kilobytes could unpack to many messages of that size.
            timeout_graceful_shutdown=_CLOSING_SECONDS,
            log_config=_log_config(LOG_LEVELS[log_level]),
            log_level=max(LOG_LEVELS[log_level], logging.INFO),  # Below that, it prints websockets' keys and prompts.
        )
        super().__init__(config)
        self._watchdog = Watchdog(self.server_state.connections, limits.idle_seconds)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watching = asyncio.create_task(self._watchdog.run())
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_after_the_grace())
        try:
            await super().shutdown(sockets)
        finally:
            ending.cancel()

    async def _end_after_the_grace(self) -> None:
        await asyncio.sleep(self.grace_seconds)
        self.service.queue.close()
        while True:
            await asyncio.sleep(_LAST_REPLY_SECONDS)
            self._watchdog.close_all_but_the_working()


def _log_config(level: int) -> dict[str, Any]:
    config = copy.deepcopy(LOGGING_CONFIG)
    config["loggers"][LOG.name] = {"handlers": ["default"], "level": level}
    return config
