"""/v1/images/generations and /v1/images/edits."""

import base64
import io
import json
import secrets
import time
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines.apps.batch import cells
from omni_pipelines.apps.server.batcher import Batcher
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.fields import Fields
from omni_pipelines.apps.server.openapi import settings_body
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.cosmos3.outputs import ImageOutput, one_sample
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.media.mask import read_mask
from omni_pipelines.spec.errors import ArgumentError

_PER_REQUEST = ("prompt", "seed", "num_images_per_prompt")  # Requests that share a call may differ in these.


class _Encoding(NamedTuple):
    format: str
    quality: int
    as_file: bool


class _Samples(NamedTuple):
    prompts: list[str]
    seeds: list[int]


def image_routes(service: Service) -> APIRouter:
    router, batcher = APIRouter(tags=["Images"]), Batcher()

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
                arguments, workload = await in_thread(partial(_translate, job, needs_image))
                if encoding.as_file and workload.samples > 1:
                    raise ArgumentError("`response_format` file holds one image, so `count` should be 1.")
                outputs = await while_connected(request, _draw(service, batcher, arguments, workload))
                return await in_thread(partial(_reply, outputs, encoding, job.fields.headers))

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


def _translate(job: Translation, needs_image: bool) -> tuple[dict[str, Any], Workload]:
    job.take_common_fields()
    if needs_image and "image" not in job.arguments:
        raise ArgumentError("`image` is required.")
    arguments, limits = job.finish("image"), job.service.limits
    # Resolving the request fits its inputs to the stated size, so that is checked first.
    limits.require(
        "max_pixels", arguments.get("width", 1) * arguments.get("height", 1), "The area of a frame of this `width`"
    )
    if "mask_image" in arguments:
        # OpenAI's API says what transparency means, so white paint on it is not ambiguous here.
        arguments["mask_image"] = read_mask(arguments["mask_image"], refuse_white_paint=False)

    workload = job.service.workload("image", arguments)
    if workload.request.keeps_size:  # Each result is then as large as the input, whatever size it is drawn at.
        pixels = workload.request.output_pixels * workload.samples
        limits.require("max_input_pixels", pixels, "`count` times the image's area")
    return arguments, workload


async def _draw(service: Service, batcher: Batcher, arguments: dict[str, Any], workload: Workload) -> list[ImageOutput]:
    """An output for each image."""
    shared = {name: value for name, value in arguments.items() if name not in _PER_REQUEST}
    first_seed = arguments.get("seed", secrets.randbits(31))
    seeds = [(first_seed + copy) % 2**63 for copy in range(workload.samples)]
    own = _Samples(workload.request.prompt * workload.samples, seeds)

    def draw_all(requests: list[_Samples], cancel: Event) -> list[list[ImageOutput]]:
        prompts = [prompt for request in requests for prompt in request.prompts]
        all_seeds = [seed for request in requests for seed in request.seeds]
        output = service.pipeline("image")(prompts, seed=all_seeds, cancel=cancel, **shared)
        samples = (one_sample(output, index) for index in range(len(prompts)))
        return [[next(samples) for _ in request.seeds] for request in requests]

    async def call(requests: list[_Samples]) -> list[list[ImageOutput]]:
        return await service.render(workload, partial(draw_all, requests))

    most = service.room_in_a_pass(workload)
    if most < 2 or "image" in shared:
        (outputs,) = await call([own])
        return outputs
    return await batcher.submit((json.dumps(shared, sort_keys=True), workload.samples), own, call, most)


def _reply(outputs: list[ImageOutput], encoding: _Encoding, headers: dict[str, str]) -> Response:
    files = []
    for output in outputs:
        buffer = io.BytesIO()
        output.images[0].save(buffer, encoding.format, quality=encoding.quality)
        files.append(buffer.getvalue())
    if encoding.as_file:
        return Response(files[0], headers=headers, media_type=f"image/{encoding.format}")

    data = [
        {
            "b64_json": base64.b64encode(file).decode(),
            "revised_prompt": output.get("captions", [None])[0],
            "seed": output["seeds"][0],
        }
        for file, output in zip(files, outputs, strict=True)
    ]
    width, height = outputs[0].images[0].size
    body = {"created": int(time.time()), "data": data, "output_format": encoding.format, "size": f"{width}x{height}"}
    return JSONResponse(body, headers=headers)
