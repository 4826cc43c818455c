"""/v1/videos: jobs, and /v1/videos/sync."""

from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import Plan
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.routes.media import MediaRequest
from omni_pipelines.apps.server.routes.openapi import settings_body
from omni_pipelines.apps.server.routes.streams import HeldStream
from omni_pipelines.apps.server.video_jobs import VideoJob
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.dialects.http_dialect import QUERY
from omni_pipelines.dialects.http_fields import Fields
from omni_pipelines.spec.errors import ArgumentError

router = APIRouter(prefix="/v1/videos", tags=["Videos"])
_BODY = settings_body(["video", "transfer", "action"], "multipart/form-data")
_POLLING = {"OpenAI-Poll-After-Ms": "250"}
_PIECE_BYTES = 2**18


async def _named_job(request: Request, video_id: str) -> VideoJob:
    return request.app.state.jobs.find(video_id, caller_of(request))


_NamedJob = Annotated[VideoJob, Depends(_named_job)]


@router.post("", openapi_extra=_BODY)
async def create(request: Request) -> Response:
    """Starts a job for a video, a transfer, actions or a world model's rollout.

    Beside the settings, it takes these fields of OpenAI, vLLM-Omni and SGLang:

    - `seconds` is the length.
    - `input_reference`, `image_reference`, `video_reference` or `video_url` is the image or video to start from.
    - `generate_sound` and `audio_reference` are for audio. `sound_duration` has to be the video's length, or 0.
    - `edge`, `blur`, `depth`, `seg` and `wsm` each give a control.
    - So do `control_reference` with `control_type`, and `control_path` with `control_hint`.
    - `action_mode`, `action`, `action_chunk_size` and `image_size` are for actions.

    For actions the size follows the input, so `size` may only repeat the input's or its tier's. A transfer that derives
    no control does not use a source video, and the header `X-Omni-Warning` says so.
    """
    with ExitStack() as held, ExitStack() as kept:
        job, plan, fields = await _new_job(request, held, kept)
        request.app.state.jobs.start(job, job.run(plan, fields.client_names), held.pop_all())
        kept.pop_all()  # The job's results are now deleted with the job.
    return JSONResponse(job.described(), headers=fields.headers)


@router.post("/sync", openapi_extra=_BODY)
async def make(request: Request) -> Response:
    """Generates one video from the same fields, and replies with its MP4."""
    with ExitStack() as held, ExitStack() as kept:
        job, plan, fields = await _new_job(request, held, kept)
        with in_clients_words(fields.client_names):
            _require_one_video(plan)
        await while_connected(request, job.run(plan, fields.client_names))
        if job.error:
            raise job.error
        facts = {"X-Request-Id": job.id, "X-Model": quote(job.facts["model"]), "X-Seed": str(job.facts["seed"])}
        facts["X-Inference-Time-S"] = f"{job.facts['inference_time_s']:.3f}"
        return _video_reply(job.videos[0], facts | fields.headers, kept.pop_all())


@router.get("")
async def list_jobs(
    request: Request,
    after: str | None = None,
    limit: Annotated[int, Query(ge=0, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists the caller's jobs, in pages that `after`, `limit` and `order` choose."""
    query = Fields(request.query_params.multi_items(), ("after", "limit", "order"), QUERY)
    jobs = sorted(request.app.state.jobs.of(caller_of(request)), key=lambda job: job.id, reverse=order == "desc")
    if after is not None:
        jobs = [job for job in jobs if (job.id > after if order == "asc" else job.id < after)]
    page = [job.described() for job in jobs[:limit]]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return JSONResponse({"object": "list", "data": page, **ends, "has_more": limit < len(jobs)}, headers=query.headers)


@router.get("/{video_id}")
async def retrieve(job: _NamedJob) -> Response:
    """Gives a job's status and progress, and any `action` that it has predicted."""
    return JSONResponse(job.described(), headers=_POLLING)


@router.get("/{video_id}/content")
async def content(
    request: Request, job: _NamedJob, index: Annotated[int, Query(ge=0)] = 0, variant: Literal["video"] = "video"
) -> Response:
    """Gives a finished job's MP4. `index` chooses among several samples."""
    query = Fields(request.query_params.multi_items(), ("index", "variant"), QUERY)
    if job.error:
        raise ApiError(422, job.error.code, job.error.message, job.error.param)
    if index >= len(job.videos):
        raise ApiError(404, "not_found", f"The job is {job.status}, and has no video with `index` {index}.", "index")
    return _video_reply(job.videos[index], query.headers, ExitStack())


@router.delete("/{video_id}")
async def delete(request: Request, job: _NamedJob) -> dict[str, Any]:
    """Cancels the job, and removes its files."""
    request.app.state.jobs.delete(job)
    return {"id": job.id, "object": "video.deleted", "deleted": True}


async def _new_job(request: Request, held: ExitStack, kept: ExitStack) -> tuple[VideoJob, Plan[Any], Fields]:
    """`held` gets what the job needs while it runs: its place in the queue and its inputs. `kept` gets its results."""
    asked = MediaRequest(request)
    held.enter_context(asked.service.queue.place())
    held.callback(asked.files.close)
    results = kept.enter_context(closing(RequestFiles(asked.service)))
    plan = await in_thread(asked.plan_video, await request.body(), results.new_path(".mp4"))
    return VideoJob(asked.service, plan, caller_of(request), results), plan, asked.fields


def _require_one_video(plan: Plan[Any]) -> None:
    if plan.workload.samples > 1:
        raise ArgumentError("This route answers with one video. For `count` above 1, start a job.")
    if plan.request.kind == "action" and plan.request.actions is None:
        raise ArgumentError("This route cannot answer with actions. For this `mode`, start a job.")


def _video_reply(path: Path, headers: dict[str, str], kept: ExitStack) -> Response:
    """It is sent in pieces, so that a slow reader holds little memory. `kept` is closed afterwards."""
    held = AsyncExitStack()
    held.push(kept)
    file = held.enter_context(path.open("rb"))  # It is opened at once, since its job may expire meanwhile.
    pieces = iter(partial(file.read, _PIECE_BYTES), b"")
    return HeldStream(pieces, held, headers | {"Content-Type": "video/mp4", "Content-Length": str(path.stat().st_size)})
