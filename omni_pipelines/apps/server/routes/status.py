"""/v1/models, /health and /metrics."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.service import Service, service_of

router = APIRouter(tags=["Status"])


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    """Lists the served models, with the adapters that a request may choose."""
    service = service_of(request)
    return {"object": "list", "data": [_described(service, name) for name in service.model_names]}


@router.get("/v1/models/{model:path}")
async def retrieve_model(request: Request, model: str) -> dict[str, Any]:
    """Describes one of the served models."""
    return _described(service_of(request), model)


@router.get("/health")
@router.get("/v1/health/ready", include_in_schema=False)
async def health() -> dict[str, str]:
    """Answers once the model is loaded. It needs no key."""
    return {"status": "healthy"}


@router.get("/healthz", include_in_schema=False)
async def openpi_health() -> Response:
    """The health check of OpenPI's clients. It needs no key."""
    return Response("OK\n", media_type="text/plain")


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Gives the whole server's metrics for Prometheus. Their names start with `omni_`."""
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _described(service: Service, name: str) -> dict[str, Any]:
    if name not in service.model_names:
        raise ApiError(404, "not_found", "This server has no such model.")
    adapters = list(service.adapters) if name == service.model_names[0] else []
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "omni-pipelines",
        "adapters": adapters,
    }
