"""/v1/videos: jobs, and /v1/videos/sync."""

from contextlib import ExitStack, closing
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines.apps.server.clip_fields import translate_clip
from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.fields import read_fields
from omni_pipelines.apps.server.openapi import settings_body
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.apps.server.video_jobs import VideoJob, VideoJobs
from omni_pipelines.apps.server.work_queue import in_thread, while_connected

_POLLING = {"OpenAI-Poll-After-Ms": "250"}


def video_routes(service: Service, jobs: VideoJobs) -> APIRouter:
    router = APIRouter(prefix="/v1/videos", tags=["Videos"])
    body = settings_body(["video", "transfer", "action"], "multipart/form-data")

    async def read_job(request: Request, held: ExitStack) -> VideoJob:
        held.enter_context(service.queue.place())
        translation = Translation(service, await read_fields(request, service.limits.max_body_bytes))
        held.enter_context(closing(translation.files))
        with translation.in_clients_words():
            return VideoJob(translation, *await in_thread(partial(translate_clip, translation)))

    @router.post("", openapi_extra=body)
    async def create(request: Request) -> Response:
        """Starts a job: a clip, a transfer or actions."""
        with ExitStack() as held:
            job = await read_job(request, held)
            jobs.start(job, held.pop_all())
        return JSONResponse(job.described(), headers=job.translation.headers)

    @router.post("/sync", openapi_extra=body)
    async def make(request: Request) -> Response:
        """Makes one clip, and answers with its MP4."""
        with ExitStack() as held:
            job = await read_job(request, held)
            held.enter_context(closing(job.results))
            if job.workload.samples > 1:
                raise ValueError("This route answers with one clip. For `num_outputs_per_prompt` above 1, start a job.")
            if job.mode == "action" and job.workload.request.actions is None:
                raise ValueError("This route cannot answer with actions. For this `action_mode`, start a job.")
            await while_connected(request, job.run())
            if job.error:
                raise job.error
            facts = {"X-Request-Id": job.id, "X-Model": quote(service.model_names[0]), "X-Seed": str(job.facts["seed"])}
            facts["X-Inference-Time-S"] = f"{job.facts['inference_time_s']:.3f}"
            return await _content(job, 0, facts | job.translation.headers)

    @router.get("")
    async def list_jobs(
        after: str | None = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> dict[str, Any]:
        ids = sorted(jobs.jobs, reverse=order == "desc")
        if after is not None:
            ids = [job_id for job_id in ids if (job_id > after if order == "asc" else job_id < after)]
        page = [jobs.find(job_id).described() for job_id in ids[:limit]]
        ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
        return {"object": "list", "data": page, **ends, "has_more": limit < len(ids)}

    @router.get("/{video_id}")
    async def retrieve(video_id: str) -> Response:
        return JSONResponse(jobs.find(video_id).described(), headers=_POLLING)

    @router.get("/{video_id}/content")
    async def content(
        video_id: str, index: Annotated[int, Query(ge=0)] = 0, variant: Literal["video"] = "video"
    ) -> Response:
        """The MP4. `index` chooses among several samples."""
        job = jobs.find(video_id)
        if job.error:
            raise ApiError(422, job.error.code, job.error.message)
        if job.status != "completed" or index >= len(job.clips):
            raise ApiError(404, "not_found", f"The job is {job.status}, and has no clip with `index` {index}.")
        return await _content(job, index, {})

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> dict[str, Any]:
        """Cancels the job, and removes its files."""
        jobs.delete(jobs.find(video_id).id)
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    return router


async def _content(job: VideoJob, index: int, headers: dict[str, str]) -> Response:
    with job.clips[index].open("rb") as file:  # It is opened at once, since the job may expire while it is read.
        return Response(await in_thread(file.read), headers=headers, media_type="video/mp4")
