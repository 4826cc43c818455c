"""/v1/videos: jobs, and /v1/videos/sync."""

from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import Plan
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.routes.media import MediaRequest
from omni_pipelines.apps.server.routes.openapi import settings_body
from omni_pipelines.apps.server.routes.streams import HeldStream
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.video_jobs import VideoJob, VideoJobs
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.dialects.http_dialect import QUERY
from omni_pipelines.dialects.http_fields import Fields
from omni_pipelines.spec.errors import ArgumentError

_POLLING = {"OpenAI-Poll-After-Ms": "250"}
_PIECE_BYTES = 2**18


def video_routes(service: Service, jobs: VideoJobs) -> APIRouter:
    router = APIRouter(prefix="/v1/videos", tags=["Videos"])
    body = settings_body(["video", "transfer", "action"], "multipart/form-data")

    @router.post("", openapi_extra=body)
    async def create(request: Request) -> Response:
        """Starts a job: a video, a transfer or actions."""
        with ExitStack() as held, ExitStack() as kept:
            results = kept.enter_context(closing(RequestFiles(service)))
            plan, fields = await _plan(service, request, held, results)
            job = VideoJob(service, plan, caller_of(request), results)
            jobs.start(job, job.run(plan, fields.client_names), held.pop_all())
            kept.pop_all()  # The job's results are now deleted with the job.
        return JSONResponse(job.described(), headers=fields.headers)

    @router.post("/sync", openapi_extra=body)
    async def make(request: Request) -> Response:
        """Makes one video, and answers with its MP4."""
        with ExitStack() as held, ExitStack() as kept:
            results = kept.enter_context(closing(RequestFiles(service)))
            plan, fields = await _plan(service, request, held, results)
            with in_clients_words(fields.client_names):
                _require_one_video(plan)
            job = VideoJob(service, plan, caller_of(request), results)
            await while_connected(request, job.run(plan, fields.client_names))
            if job.error:
                raise job.error
            facts = {"X-Request-Id": job.id, "X-Model": quote(service.model_names[0]), "X-Seed": str(job.facts["seed"])}
            facts["X-Inference-Time-S"] = f"{job.facts['inference_time_s']:.3f}"
            return _video_reply(job.videos[0], facts | fields.headers, kept.pop_all())

    @router.get("")
    async def list_jobs(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        query = Fields(request.query_params.multi_items(), ("after", "limit", "order"), QUERY)
        caller = caller_of(request)
        ids = sorted(jobs.ids_of(caller), reverse=order == "desc")
        if after is not None:
            ids = [job_id for job_id in ids if (job_id > after if order == "asc" else job_id < after)]
        page = [jobs.find(job_id, caller).described() for job_id in ids[:limit]]
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        return JSONResponse(
            {"object": "list", "data": page, **ends, "has_more": limit < len(ids)}, headers=query.headers
        )

    @router.get("/{video_id}")
    async def retrieve(request: Request, video_id: str) -> Response:
        return JSONResponse(jobs.find(video_id, caller_of(request)).described(), headers=_POLLING)

    @router.get("/{video_id}/content")
    async def content(
        request: Request, video_id: str, index: Annotated[int, Query(ge=0)] = 0, variant: Literal["video"] = "video"
    ) -> Response:
        """The MP4. `index` chooses among several samples."""
        query = Fields(request.query_params.multi_items(), ("index", "variant"), QUERY)
        job = jobs.find(video_id, caller_of(request))
        if job.error:
            raise ApiError(422, job.error.code, job.error.message, job.error.param)
        if job.status != "completed" or index >= len(job.videos):
            raise ApiError(
                404, "not_found", f"The job is {job.status}, and has no video with `index` {index}.", "index"
            )
        return _video_reply(job.videos[index], query.headers, ExitStack())

    @router.delete("/{video_id}")
    async def delete(request: Request, video_id: str) -> dict[str, Any]:
        """Cancels the job, and removes its files."""
        jobs.delete(jobs.find(video_id, caller_of(request)).id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    return router


async def _plan(service: Service, request: Request, held: ExitStack, results: RequestFiles) -> tuple[Plan[Any], Fields]:
    """`held` gets what a job needs until it ends: its place in the queue, and its input files."""
    held.enter_context(service.queue.place())
    asked = held.enter_context(closing(MediaRequest(service, await read_body(request), caller_of(request))))
    with in_clients_words(asked.fields.client_names):
        return await in_thread(partial(asked.plan_video, results.new_path(".mp4"))), asked.fields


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
