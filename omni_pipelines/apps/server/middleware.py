"""What every request passes through: the key, the limits on its body and its pace, errors and the metrics."""

import time
from contextlib import suppress

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from omni_pipelines.apps.server.callers import Callers
from omni_pipelines.apps.server.errors import LOG, ApiError
from omni_pipelines.apps.server.patience import Patience
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.uploads import Uploads

HEALTH_PATHS = ("/health", "/healthz", "/v1/health/ready")


class AuthMiddleware:
    def __init__(self, app: ASGIApp, service: Service, callers: Callers) -> None:
        self.app, self.service, self.callers = app, service, callers
        self.uploads = Uploads(service.limits, service.queue)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._answer(scope, receive, send)
        elif scope["type"] == "websocket" and not self.callers.admit(scope):
            await WebSocketClose()(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), None
        patience = Patience(self.service.limits.idle_seconds)

        async def watched_send(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            try:
                async with patience.waiting():
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None
            patience.credit(len(message.get("body", b"")))

        try:
            await self.app(scope, await self._admitted(scope, receive), watched_send)
        except Exception as error:
            refusal = ApiError.of(error)
            LOG.debug("A request ended with %s.", refusal.code)  # The message may quote a prompt.
            if status is None:
                with suppress(ClientDisconnect):
                    await refusal.response()(scope, receive, watched_send)
        route = getattr(scope.get("route"), "path", "other")  # A client's own paths would make labels without end.
        self.service.metrics.requests.labels(route, status).inc()
        self.service.metrics.seconds.labels(route).observe(time.monotonic() - started)

    async def _admitted(self, scope: Scope, receive: Receive) -> Receive:
        if scope["path"].removeprefix(scope.get("root_path", "")) in HEALTH_PATHS:
            return receive
        if not self.callers.admit(scope):
            raise ApiError(401, "invalid_api_key", "Send the server's key as Authorization: Bearer KEY.")
        return await self.uploads.received(scope, receive)
