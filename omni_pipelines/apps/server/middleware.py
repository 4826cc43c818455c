"""What every request passes through: the key, the limit on its body, errors and the metrics."""

import asyncio
import time

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_pipelines.apps.server.callers import Callers
from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.service import Service

HEALTH_PATHS = ("/health", "/healthz", "/v1/health/ready")
_POLICY_VIOLATION = 1008  # a websocket's close code


class Gate:
    def __init__(self, app: ASGIApp, service: Service, callers: Callers) -> None:
        self.app, self.service, self.callers = app, service, callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._answer(scope, receive, send)
        elif scope["type"] == "websocket" and not self.callers.admit(scope):
            await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
        else:
            await self.app(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status, received = time.monotonic(), None, 0
        idle_seconds, has_whole_body = self.service.limits.idle_seconds, False

        async def limited_receive() -> Message:
            nonlocal received, has_whole_body
            try:
                # After the body, a call waits only to learn that the client has left.
                async with asyncio.timeout(None if has_whole_body else idle_seconds):
                    message = await receive()
            except TimeoutError:
                raise ApiError(408, "timeout", f"No more of the request came for {idle_seconds:g} seconds.") from None
            has_whole_body = not message.get("more_body")
            received += len(message.get("body", b""))
            self._require_small(received)
            return message

        async def watched_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            try:
                # Python 3.11's `wait_for` loses a cancellation that comes as the send ends, and the work would go on.
                async with asyncio.timeout(idle_seconds):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        try:
            is_health = scope["path"].removeprefix(scope.get("root_path", "")) in HEALTH_PATHS
            if not (is_health or self.callers.admit(scope)):
                raise ApiError(401, "invalid_api_key", "Send the server's key as Authorization: Bearer KEY.")
            self._require_small(int(Headers(scope=scope).get("content-length", 0)))
            await self.app(scope, limited_receive, watched_send)
        except Exception as error:
            refusal = ApiError.of(error)
            if status is None:
                await refusal.response()(scope, receive, watched_send)
        route = getattr(scope.get("route"), "path", "other")  # A client's own paths would make labels without end.
        self.service.metrics.requests.labels(route, status).inc()
        self.service.metrics.seconds.labels(route).observe(time.monotonic() - started)

    def _require_small(self, size: int) -> None:
        if size > (most := self.service.limits.max_body_bytes):
            raise ApiError(413, "body_too_large", f"The request has more than this server's {most:,} bytes.")
