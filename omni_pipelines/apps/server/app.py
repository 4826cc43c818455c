"""Puts the routes together."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from omni_pipelines.spec.extras import require

for _module in ("fastapi", "fastapi_offline", "msgpack", "prometheus_client", "python_multipart"):
    require(_module, "serve")  # before the other modules of the server import them

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException

from omni_pipelines import Cosmos3Pipeline, TextPipeline
from omni_pipelines.apps.server import robots, worlds
from omni_pipelines.apps.server.callers import Callers
from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.apps.server.middleware import AuthMiddleware
from omni_pipelines.apps.server.routes import images, status, text, videos
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.video_jobs import VideoJobs
from omni_pipelines.apps.site_guard import SiteGuard
from omni_pipelines.apps.sites import Sites, as_list
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike

ROUTERS = [module.router for module in (images, videos, text, robots, worlds, status)]


def build_app(
    pipe: Cosmos3Pipeline | TextPipeline | None,
    llm: TextPipeline | None = None,
    *,
    api_key: str | Sequence[str] | None = None,
    allow_origins: Sequence[str] = (),
    allow_hosts: Sequence[str] = (),
    limits: ServerLimits | None = None,
    allowed_local_media_path: PathLike | None = None,
    allow_urls: bool = False,
    served_model_name: str | None = None,
) -> FastAPI:
    """An ASGI app on a loaded pipeline's weights. Run it in one process, with one event loop.

    Args:
        pipe: Any Cosmos3 pipeline, which then serves every mode; or a `TextPipeline` to serve alone.
        llm: The model of the text routes. If left out, the pipeline's own reasoner.
        api_key: One key or several. Every route but health then needs one, and each sees only its own jobs.
        allow_origins: Other sites whose pages may send requests, such as "http://localhost:3000".
        allow_hosts: Names besides localhost under which requests may arrive on loopback, such as a reverse proxy's.
        allowed_local_media_path: The folder under which requests may name files. Without it they can name none.
        allow_urls: Download the inputs that requests name by an http or https URL.
        served_model_name: The model's id, in place of the name that it was loaded by.
    """
    if isinstance(pipe, TextPipeline) and llm is None:
        pipe, llm = None, pipe
    if not isinstance(pipe, Cosmos3Pipeline | None) or not isinstance(llm, TextPipeline | None) or pipe is llm:
        raise TypeError("`pipe` should be a loaded Cosmos3 pipeline or TextPipeline, and `llm` a TextPipeline.")
    if pipe is not None and pipe.transformer.ranks is not None:
        raise ArgumentError("A pipeline with `parallel` cannot be served. Start a server for each GPU.")
    api_keys = [] if api_key is None else as_list(api_key)
    if api_key is not None and not (api_keys and all(key.strip() for key in api_keys)):
        raise ArgumentError("`api_key` is empty.")
    sites = Sites(allow_hosts, allow_origins)
    folder = None if allowed_local_media_path is None else Path(allowed_local_media_path).expanduser().resolve()
    if folder is not None and not folder.is_dir():
        raise ArgumentError("`allowed_local_media_path`: there is no folder {}.", folder)

    service = Service(
        pipe, llm, limits or ServerLimits(), model_name=served_model_name, media_folder=folder, allow_urls=allow_urls
    )
    app = FastAPIOffline(redoc_url=None, title="omni-pipelines", version="1", lifespan=_lifespan)
    app.state.service = service
    app.state.jobs = VideoJobs(service)
    for router in ROUTERS:
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError):  # FastAPI would answer these in a shape of its own.
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(AuthMiddleware, service=service, callers=Callers(api_keys))
    app.add_middleware(SiteGuard, sites=sites)  # It is outermost, since a browser's preflight request has no key.
    return app


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    yield
    await app.state.jobs.close()


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        error = ArgumentError("`{}`: {}.", fault["loc"][-1], fault["msg"])
    response = ApiError.of(error).response()
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})  # such as the Allow of a 405
    return response
