"""Videos that are made in the background, and kept for a while within a budget."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from uuid import uuid4

from torch import Tensor

from omni_pipelines import CallFuture, Plan
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.spec.action_request import ActionRequest
from omni_pipelines.spec.embodiments import find_embodiment

_DENOISING_PERCENT = 95  # The rest is for decoding.
_LEAST_BYTES = 2**16  # that a job counts for, so that the budget bounds the number of failed ones too


class VideoJob:
    """Once it has ended it holds neither its plan nor its future, which have the inputs and the call's tensors."""

    def __init__(self, service: Service, plan: Plan[Any], caller: str, results: RequestFiles) -> None:
        self.id = f"video_{time.time_ns():016x}{uuid4().hex}"  # Ids sort by age, so a deleted one can end a page.
        self.service = service
        self.caller = caller
        self.results = results
        self.videos: list[Path] = []
        self.facts = _described_plan(plan)
        self.facts.update(model=service.model_names[0], created_at=int(time.time()))
        self.error: ApiError | None = None
        self._future: CallFuture | None = None
        self._ended_at: int | None = None

    async def run(self, plan: Plan[Any], client_names: dict[str, str]) -> None:
        try:
            with in_clients_words(client_names):
                self._future = self.service.pipeline(plan.request.kind).submit(plan)
                output = await self.service.queue.result_of(self._future)
        except Exception as error:
            self.error = ApiError.of(error)
        else:
            self.videos = output.frames
            self.facts |= {"seed": output.seeds[0], "inference_time_s": sum(output.stats.seconds.values())}
            if output.get("actions") is not None:
                self.facts["action"] = _described_actions(output.actions, plan.request)
        self._future = None
        self._ended_at = int(time.time())

    @property
    def status(self) -> str:
        if self._ended_at is not None:
            return "failed" if self.error else "completed"
        has_started = self._future is not None and (self._future.running() or self._future.done())
        return "in_progress" if has_started else "queued"

    @property
    def progress(self) -> int:
        if self.status == "completed":
            return 100
        return int(_DENOISING_PERCENT * self._future.progress) if self._future else 0

    def described(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "object": "video",
            "status": self.status,
            "progress": self.progress,
            "completed_at": self._ended_at,
            "expires_at": self._ended_at and self._ended_at + self.service.limits.keep_seconds,
            "error": self.error and {"code": self.error.code, "message": self.error.message},
            **self.facts,
        }

    def stored_bytes(self) -> int:
        on_disk = sum(video.stat().st_size for video in self.videos)
        return max(_LEAST_BYTES, on_disk + len(json.dumps(self.described())))


def _described_plan(plan: Plan[Any]) -> dict[str, Any]:
    request = plan.request
    height, width = request.output_size or (plan.workload.height, plan.workload.width)
    return {
        "prompt": request.prompt[0],
        "size": f"{width}x{height}",
        "seconds": f"{plan.total_frames / request.fps:g}",
        "fps": request.fps,
        "num_frames": plan.total_frames,
    }


def _described_actions(actions: Tensor, request: ActionRequest) -> dict[str, Any]:
    """[steps, width] for one sample, and [samples, steps, width] for several."""
    rows = actions[0] if len(actions) == 1 else actions
    return {
        "data": rows.tolist(),
        "shape": list(rows.shape),
        "dtype": "float32",
        "raw_action_dim": rows.shape[-1],
        "action_mode": request.mode,
        "domain_id": find_embodiment(request.domain_name).domain,
    }


class VideoJobs:
    """Each job has a task that runs it and then keeps it until it expires. Only the event loop calls this."""

    def __init__(self, service: Service) -> None:
        self._limits = service.limits
        self._jobs: dict[str, VideoJob] = {}
        self._tasks: dict[VideoJob, asyncio.Task[None]] = {}  # A deleted job has one until it has stopped.
        self._sizes: dict[VideoJob, int] = {}  # of those that have ended, in that order
        service.metrics.stored_bytes.set_function(lambda: sum(self._sizes.values()))

    def start(self, job: VideoJob, work: Coroutine[Any, Any, None], held: ExitStack) -> None:
        """`held` has the job's input files and its place in the queue, which it needs until it ends."""
        self._jobs[job.id] = job
        self._tasks[job] = asyncio.create_task(self._run_and_keep(job, work, held))

    def of(self, caller: str) -> list[VideoJob]:
        return [job for job in self._jobs.values() if job.caller == caller]

    def find(self, job_id: str, caller: str) -> VideoJob:
        """Another caller's job gets the same answer as one that does not exist."""
        if job_id not in self._jobs or self._jobs[job_id].caller != caller:
            raise ApiError(404, "not_found", "There is no such job. It may have expired.")
        return self._jobs[job_id]

    def delete(self, job: VideoJob) -> None:
        """A running job is cancelled, and its files go once it has stopped."""
        self._forget(job)
        self._tasks[job].cancel()

    async def close(self) -> None:
        for job in list(self._jobs.values()):
            self.delete(job)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _run_and_keep(self, job: VideoJob, work: Coroutine[Any, Any, None], held: ExitStack) -> None:
        try:
            with held:
                await work
            self._make_room_for(job)
            await asyncio.sleep(self._limits.keep_seconds)
        finally:
            self._forget(job)
            del self._tasks[job]
            job.results.close()

    def _make_room_for(self, job: VideoJob) -> None:
        budget = self._limits.max_stored_bytes
        if job.stored_bytes() > budget and job.videos:
            job.results.close()
            job.videos = []
            job.error = ApiError(507, "too_large_to_keep", "The video is larger than this server keeps.")
        self._sizes[job] = job.stored_bytes()
        while len(self._sizes) > 1 and sum(self._sizes.values()) > budget:
            self.delete(self._first_to_go())

    def _first_to_go(self) -> VideoJob:
        """The oldest job of the caller that stores the most, so that one caller cannot push out another's results."""
        stored: Counter[str] = Counter()
        for job, size in self._sizes.items():
            stored[job.caller] += size
        ((caller, _),) = stored.most_common(1)
        return next(job for job in self._sizes if job.caller == caller)

    def _forget(self, job: VideoJob) -> None:
        self._jobs.pop(job.id, None)
        self._sizes.pop(job, None)
