"""/v1/images/generations and /v1/images/edits."""

import asyncio
import base64
import io
import time
from contextlib import closing

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image

from omni_pipelines import ImageOutput
from omni_pipelines.apps.server.routes.media import MediaRequest
from omni_pipelines.apps.server.routes.openapi import settings_body
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.dialects.vllm_omni import ImageEncoding

router = APIRouter(prefix="/v1/images", tags=["Images"])
_PNG_LEVEL = 1  # Pillow's 6 saves a fifth of the bytes, and takes nearly four times as long.


@router.post("/generations", openapi_extra=settings_body(["image"], "application/json"))
async def generate(request: Request) -> Response:
    """Generates images, as `b64_json` with each one's `seed`.

    With `response_format` set to `file`, the reply is one image file. `output_format` is png, jpeg or webp, and
    `output_compression` sets the quality of the last two. A PNG is compressed lightly, for speed.
    """
    return await _answer(request, needs_image=False)


@router.post("/edits", openapi_extra=settings_body(["image"], "multipart/form-data"))
async def edit(request: Request) -> Response:
    """Edits one `image` by instruction, or redraws it with `strength` or `mask`.

    If the mask has transparency, its transparent parts are redrawn and its opaque parts stay, whatever their colour.
    Otherwise its white parts are redrawn.
    """
    return await _answer(request, needs_image=True)


async def _answer(request: Request, *, needs_image: bool) -> Response:
    asked = MediaRequest(request)
    service = asked.service
    with service.queue.place(), closing(asked.files):
        plan, encoding = await in_thread(asked.plan_image, await request.body(), needs_image)
        output = await while_connected(request, service.generate(plan, asked.fields.client_names))
        return await asyncio.to_thread(_reply, output, encoding, asked.fields.headers)


def _reply(output: ImageOutput, encoding: ImageEncoding, headers: dict[str, str]) -> Response:
    files = [_encoded(image, encoding) for image in output.images]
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


def _encoded(image: Image.Image, encoding: ImageEncoding) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, encoding.format, quality=encoding.quality, compress_level=_PNG_LEVEL)
    return buffer.getvalue()
