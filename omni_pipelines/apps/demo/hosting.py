"""Launches the page behind the guard that turns away foreign hosts and other sites' pages."""

from typing import Any
from urllib.parse import urlsplit

import gradio as gr
from gradio.routes import App, ORJSONResponse
from starlette.types import ASGIApp

from omni_pipelines.apps.site_guard import SiteGuard
from omni_pipelines.apps.sites import ANY, Sites


class GuardedBlocks(gr.Blocks):
    def __init__(self, sites: Sites, **options: Any) -> None:
        self.sites = sites
        super().__init__(**options)

    @property
    def share_url(self) -> str | None:
        return self._share_url

    @share_url.setter
    def share_url(self, url: str | None) -> None:
        """`launch` sets this once its tunnel is open, and may never return."""
        self._share_url = url
        if url is not None:
            self.sites.allow_host(urlsplit(url).netloc)

    def launch(self, *arguments: Any, **options: Any) -> Any:
        """Gradio's `launch`, with the same arguments."""
        app = _GuardedApp(self.sites, **(options.get("app_kwargs") or {}))
        if named := [origin for origin in self.sites.origins if origin != ANY]:
            options.setdefault("trusted_origins", named)  # Their pages may use a visitor's sign-in.
        return super().launch(*arguments, **options, _app=app)


class _GuardedApp(App):
    """Middleware that is given to `launch` would run after Gradio's, which answers CORS preflights by its own rules."""

    def __init__(self, sites: Sites, **options: Any) -> None:
        super().__init__(**{"default_response_class": ORJSONResponse} | options)
        self.sites = sites

    def build_middleware_stack(self) -> ASGIApp:
        return SiteGuard(super().build_middleware_stack(), self.sites)
