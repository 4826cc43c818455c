"""/v1/models, /health and /metrics."""

import time
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.service import Service


def status_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Status"])
    created = int(time.time())

    def described(name: str) -> dict[str, Any]:
        adapters = list(service.adapters) if name == service.model_names[0] else []
        return {"id": name, "object": "model", "created": created, "owned_by": "omni-pipelines", "adapters": adapters}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [described(name) for name in service.model_names]}

    @router.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> dict[str, Any]:
        if model not in service.model_names:
            raise ApiError(404, "not_found", "This server has no such model.")
        return described(model)

    @router.get("/health")
    @router.get("/v1/health/ready", include_in_schema=False)
    async def health() -> dict[str, str]:
        return {"status": "healthy"}

    @router.get("/healthz", include_in_schema=False)
    async def openpi_health() -> Response:
        return Response("OK\n", media_type="text/plain")

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
