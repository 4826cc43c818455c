"""/v1/images/generations and /v1/images/edits."""

import base64
import io
import time
from contextlib import closing
from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import ImageOutput
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import in_clients_words
from omni_pipelines.apps.server.routes.media import MediaRequest
from omni_pipelines.apps.server.routes.openapi import settings_body
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.dialects.vllm_omni import ImageEncoding, take_image_encoding
from omni_pipelines.spec.errors import ArgumentError


def image_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Images"])

    @router.post("/v1/images/generations", openapi_extra=settings_body(["image"], "application/json"))
    async def generate(request: Request) -> Response:
        """Draws a prompt."""
        return await answer(request, needs_image=False)

    @router.post("/v1/images/edits", openapi_extra=settings_body(["image"], "multipart/form-data"))
    async def edit(request: Request) -> Response:
        """Edits `image` by instruction, or redraws it with `strength` or `mask`."""
        return await answer(request, needs_image=True)

    async def answer(request: Request, *, needs_image: bool) -> Response:
        with service.queue.place():
            asked = MediaRequest(service, await read_body(request), caller_of(request))
            with closing(asked), in_clients_words(asked.fields.client_names):
                if needs_image and "image" not in asked.fields:
                    raise ArgumentError("`image` is required.")
                encoding = take_image_encoding(asked.fields)
                plan = await in_thread(asked.plan_image)
                if encoding.as_file and plan.workload.samples > 1:
                    raise ArgumentError("`response_format` file holds one image, so `count` should be 1.")
                output = await while_connected(request, service.generate(plan))
                return await in_thread(partial(_reply, output, encoding, asked.fields.headers))

    return router


def _reply(output: ImageOutput, encoding: ImageEncoding, headers: dict[str, str]) -> Response:
    files = []
    for image in output.images:
        buffer = io.BytesIO()
        image.save(buffer, encoding.format, quality=encoding.quality)
        files.append(buffer.getvalue())
    if encoding.as_file:
        return Response(files[0], headers=headers, media_type=f"image/{encoding.format}")

    captions = output.get("captions", [None] * len(files))
    data = [
        {"b64_json": base64.b64encode(file).decode(), "revised_prompt": caption, "seed": seed}
        for file, caption, seed in zip(files, captions, output["seeds"], strict=True)
    ]
    width, height = output.images[0].size
    body = {"created": int(time.time()), "data": data, "output_format": encoding.format, "size": f"{width}x{height}"}
    return JSONResponse(body, headers=headers)
