"""Launches the page behind its guards: against other sites and hosts, strangers, and files given by URL."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import gradio as gr
from gradio.http_server import LOCALHOST_NAME
from gradio.routes import App, ORJSONResponse
from gradio_client.utils import is_file_obj_with_meta, is_http_url_like, traverse  # type: ignore[import-untyped]
from starlette.types import ASGIApp

from omni_pipelines.apps.site_guard import SiteGuard
from omni_pipelines.apps.sites import ANY, Sites, is_loopback

_MAX_FILE_SIZE = "30mb"


class GuardedBlocks(gr.Blocks):
    def __init__(self, sites: Sites, *, no_auth: bool, lacks_guardrail: bool, **options: Any) -> None:
        self.sites = sites
        self._no_auth = no_auth
        self._lacks_guardrail = lacks_guardrail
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

    def launch(self, **options: Any) -> Any:
        """Gradio's `launch`, with the same keyword arguments."""
        self._require_protection(options)
        app = _GuardedApp(self.sites, **(options.get("app_kwargs") or {}))
        options.setdefault("max_file_size", _MAX_FILE_SIZE)
        if named := [origin for origin in self.sites.origins if origin != ANY]:
            options.setdefault("trusted_origins", named)  # Their pages may use a visitor's sign-in.
        return super().launch(**options, _app=app)

    async def preprocess_data(self, block_fn: Any, inputs: list[Any], *arguments: Any, **options: Any) -> Any:
        """Gradio would download a file that is given by its URL, for any input and whatever its size."""
        traverse(inputs, _refuse_url, is_file_obj_with_meta)
        return await super().preprocess_data(block_fn, inputs, *arguments, **options)

    def _require_protection(self, options: Mapping[str, Any]) -> None:
        is_open = self._opens_up(options)
        has_password = options.get("auth") or options.get("auth_dependency")
        if is_open and not (has_password or self._no_auth):
            raise ValueError(
                "With a share link or on that address, anyone who can reach this machine could use the model. "
                "Pass launch(auth=(USER, PASSWORD)), or build_demo(no_auth=True) if your gateway checks who gets in."
            )
        is_behind_proxy = self._no_auth or not all(map(is_loopback, self.sites.hosts))
        if self._lacks_guardrail and (is_open or is_behind_proxy):
            raise ValueError(
                "This checkpoint asks for NVIDIA's guardrail, which is not installed, so nothing that others make "
                "would be checked. Run `pip install cosmos_guardrail`, or load it with enable_safety_checker=False."
            )

    def _opens_up(self, options: Mapping[str, Any]) -> bool:
        """Where an option is left out, this follows Gradio's defaults."""
        shares = options.get("share")
        if shares is None:
            is_hosted = gr.utils.colab_check() or gr.utils.is_hosted_notebook()
            shares = is_hosted or os.environ.get("GRADIO_SHARE", "").lower() == "true"
        return bool(shares) or not is_loopback(options.get("server_name") or LOCALHOST_NAME)


def _refuse_url(file: dict[str, Any]) -> None:
    if is_http_url_like(file["path"]):
        raise gr.Error("This demo fetches no URLs. Download the file, and upload it.", print_exception=False)


class _GuardedApp(App):
    """Middleware that is given to `launch` would run after Gradio's, which answers CORS preflights by its own rules."""

    def __init__(self, sites: Sites, **options: Any) -> None:
        super().__init__(**{"default_response_class": ORJSONResponse} | options)
        self.sites = sites

    def build_middleware_stack(self) -> ASGIApp:
        return SiteGuard(super().build_middleware_stack(), self.sites)
