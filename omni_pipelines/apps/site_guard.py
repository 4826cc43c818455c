"""ASGI middleware that holds the server and the demo to their `Sites`."""

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from omni_pipelines.apps.sites import ANY, Sites


class SiteGuard:
    """Answers 403 to a foreign host or page, and adds the CORS headers for the origins that are allowed."""

    def __init__(self, app: ASGIApp, sites: Sites) -> None:
        self.app, self.sites = app, sites
        if sites.origins:
            self.app = CORSMiddleware(
                app,
                allow_origins=sites.origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["*"],
                allow_credentials=ANY not in sites.origins,  # Gradio's client sends cookies. Only named sites may.
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app_for(scope)(scope, receive, send)

    def _app_for(self, scope: Scope) -> ASGIApp:
        if scope["type"] == "lifespan":
            return self.app
        local_address, _ = scope.get("server") or ("", None)
        refusal = self.sites.refusal(scope.get("method", "GET"), Headers(scope=scope), local_address)
        if refusal is None:
            return self.app
        if scope["type"] == "websocket":
            return WebSocketClose()  # Before the handshake, this is a 403.
        error = {"message": refusal, "type": "invalid_request_error", "param": None, "code": "forbidden_site"}
        return JSONResponse({"error": error}, 403)
