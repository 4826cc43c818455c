"""/v1/videos: jobs, and /v1/videos/sync."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from omni_pipelines import Plan
from omni_pipelines.apps.server import dialects
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.clip_fields import translate_video
from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.fields import Fields
from omni_pipelines.apps.server.openapi import settings_body
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.apps.server.video_jobs import VideoJob, VideoJobs
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.spec.errors import ArgumentError

_POLLING = {"OpenAI-Poll-After-Ms": "250"}
_PIECE_BYTES = 2**18


def video_routes(service: Service, jobs: VideoJobs) -> APIRouter:
    router = APIRouter(prefix="/v1/videos", tags=["Videos"])
    body = settings_body(["video", "transfer", "action"], "multipart/form-data")

    async def read_job(request: Request, held: ExitStack, kept: ExitStack) -> tuple[VideoJob, Plan[Any], Translation]:
        """`held` gets what the job needs until it ends, and `kept` the folder of its results."""
        held.enter_context(service.queue.place())
        translation = Translation(service, await read_body(request), caller_of(request))
        held.enter_context(closing(translation.files))
        results = kept.enter_context(closing(RequestFiles(service)))
        with translation.in_clients_words():
            plan = await in_thread(partial(translate_video, translation, results.new_path(".mp4")))
        return VideoJob(service, plan, caller_of(request), results), plan, translation

    @router.post("", openapi_extra=body)
    async def create(request: Request) -> Response:
        """Starts a job: a video, a transfer or actions."""
        with ExitStack() as held, ExitStack() as kept:
            job, plan, translation = await read_job(request, held, kept)
            jobs.start(job, job.run(plan, translation), held.pop_all())
            kept.pop_all()
        return JSONResponse(job.described(), headers=translation.fields.headers)

    @router.post("/sync", openapi_extra=body)
    async def make(request: Request) -> Response:
        """Makes one video, and answers with its MP4."""
        with ExitStack() as held, ExitStack() as kept:
            job, plan, translation = await read_job(request, held, kept)
            with translation.in_clients_words():
                _require_one_video(plan)
            await while_connected(request, job.run(plan, translation))
            if job.error:
                raise job.error
            facts = {"X-Request-Id": job.id, "X-Model": quote(service.model_names[0]), "X-Seed": str(job.facts["seed"])}
            facts["X-Inference-Time-S"] = f"{job.facts['inference_time_s']:.3f}"
            return _VideoReply(job.videos[0], facts | translation.fields.headers, kept.pop_all())

    @router.get("")
    async def list_jobs(
        request: Request,
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        query = Fields(request.query_params.multi_items(), ("after", "limit", "order"), dialects.QUERY)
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
        query = Fields(request.query_params.multi_items(), ("index", "variant"), dialects.QUERY)
        job = jobs.find(video_id, caller_of(request))
        if job.error:
            raise ApiError(422, job.error.code, job.error.message)
        if job.status != "completed" or index >= len(job.videos):
            raise ApiError(404, "not_found", f"The job is {job.status}, and has no video with `index` {index}.")
        return _VideoReply(job.videos[index], query.headers, ExitStack())

    @router.delete("/{video_id}")
    async def delete(request: Request, video_id: str) -> dict[str, Any]:
        """Cancels the job, and removes its files."""
        jobs.delete(jobs.find(video_id, caller_of(request)).id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    return router


def _require_one_video(plan: Plan[Any]) -> None:
    if plan.workload.samples > 1:
        raise ArgumentError("This route answers with one video. For `count` above 1, start a job.")
    if plan.request.kind == "action" and plan.request.actions is None:
        raise ArgumentError("This route cannot answer with actions. For this `mode`, start a job.")


class _VideoReply(StreamingResponse):
    """Sends an MP4 in pieces, so that a slow reader holds little memory. `held` is closed afterwards."""

    def __init__(self, path: Path, headers: dict[str, str], held: ExitStack) -> None:
        self._held = held
        file = held.enter_context(path.open("rb"))  # It is opened at once, since the job may expire while it is read.
        pieces = iter(partial(file.read, _PIECE_BYTES), b"")
        length = {"Content-Length": str(path.stat().st_size)}
        super().__init__(pieces, headers=headers | length, media_type="video/mp4")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            await super().__call__(scope, receive, send)
