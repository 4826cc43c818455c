"""The server's routes, from the app's routers, and the fields of its text requests."""

import inspect
from collections.abc import Iterator
from typing import Any

from docgen.markdown import field_list
from omni_pipelines.apps.server.app import ROUTERS
from omni_pipelines.dialects.openai import ChatBody, CompletionBody, EmbeddingBody

_BODIES: dict[str, Any] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/embeddings": EmbeddingBody,
}


def blocks() -> Iterator[str]:
    yield "# Routes"
    yield (
        "These are the routes of [`omni serve`](../serving.md). A running server also describes them at `/docs`. "
        "Image and video requests take the [settings](settings.md) as fields, and chat and completion requests take "
        "the [text settings](settings.md#text-settings)."
    )
    for router in ROUTERS:
        yield f"## {router.tags[0]}"
        for route in router.routes:
            yield from _route(route)


def _route(route: Any) -> Iterator[str]:
    methods = ", ".join(sorted(getattr(route, "methods", ["WebSocket"])))
    yield f"### `{methods} {route.path_format}`"
    yield inspect.getdoc(route.endpoint) or ""
    if route.path in _BODIES:
        yield field_list(_BODIES[route.path])
