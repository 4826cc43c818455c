"""/v1/images/generations and /v1/images/edits."""

import base64
import io
import time
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import ImageOutput, Plan
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.fields import Fields
from omni_pipelines.apps.server.openapi import settings_body
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.dialects import cells
from omni_pipelines.media.mask import read_mask
from omni_pipelines.spec.errors import ArgumentError


class _Encoding(NamedTuple):
    format: str
    quality: int
    as_file: bool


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
            job = Translation(service, await read_body(request), caller_of(request))
            with job.in_clients_words(), closing(job.files):
                encoding = _take_encoding(job.fields)
                plan = await in_thread(partial(_translate, job, needs_image))
                if encoding.as_file and plan.workload.samples > 1:
                    raise ArgumentError("`response_format` file holds one image, so `count` should be 1.")
                output = await while_connected(request, service.generate(plan))
                return await in_thread(partial(_reply, output, encoding, job.fields.headers))

    return router


def _take_encoding(fields: Fields) -> _Encoding:
    kind = fields.take("output_format", cells.choice, "png").replace("jpg", "jpeg")
    quality = fields.take("output_compression", cells.whole, 95)
    response = fields.take("response_format", cells.choice, "b64_json")
    if kind not in ("png", "jpeg", "webp"):
        raise ArgumentError("`output_format` should be png, jpeg or webp.")
    if not 0 <= quality <= 100:
        raise ArgumentError("`output_compression` should be from 0 to 100.")
    if response not in ("b64_json", "file"):
        raise ArgumentError("`response_format` can only be b64_json or file here.")
    return _Encoding(kind, quality, as_file=response == "file")


def _translate(job: Translation, needs_image: bool) -> Plan[Any]:
    job.take_common_fields()
    if needs_image and "image" not in job.arguments:
        raise ArgumentError("`image` is required.")
    arguments = job.finish("image")
    if "mask_image" in arguments:
        # OpenAI's API says what transparency means, so white paint on it is not ambiguous here.
        arguments["mask_image"] = read_mask(arguments["mask_image"], refuse_white_paint=False)
    return job.service.plan("image", arguments)


def _reply(output: ImageOutput, encoding: _Encoding, headers: dict[str, str]) -> Response:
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
