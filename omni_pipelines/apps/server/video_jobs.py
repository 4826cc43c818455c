"""Videos that are made in the background, and kept for a while within a budget."""

import asyncio
import json
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any
from uuid import uuid4

from omni_pipelines.apps.server.errors import ApiError
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.translation import Translation
from omni_pipelines.cosmos3.plan import Workload
from omni_pipelines.spec.embodiments import find_embodiment

_DENOISING_PERCENT = 95  # The rest is for decoding.
_LEAST_BYTES = 2**16  # that a job counts for, so that the budget bounds the number of failed ones too


class VideoJob:
    def __init__(self, translation: Translation, mode: str, arguments: dict[str, Any], workload: Workload) -> None:
        self.id = f"video_{time.time_ns():016x}{uuid4().hex}"  # Ids sort by age, so a deleted one can end a page.
        self.translation, self.mode, self.arguments, self.workload = translation, mode, arguments, workload
        self.service = translation.service
        self.caller = ""
        self.created_at = time.time()
        self.started_at: float | None = None
        self.ended_at: float | None = None
        self.steps_taken = 0
        self.results = RequestFiles(self.service)
        self.clips: list[Path] = []
        self.facts: dict[str, Any] = {}  # of the finished job
        self.error: ApiError | None = None

    async def run(self) -> None:
        try:
            with self.translation.in_clients_words():
                await self.service.render(self.workload, self._render)
        except ApiError as error:
            self.error = ApiError(*error.args)  # A copy has no traceback, which would keep the call's tensors.
        self.ended_at = time.time()

    def _render(self, cancel: Event) -> None:
        def count_step(*_: Any) -> None:
            self.steps_taken += 1

        self.started_at = time.time()
        delivery = {"save_to": self.results.new_path(".mp4"), "save_metadata": False}
        output = self.service.pipeline(self.mode)(
            **self.arguments, **delivery, callback_on_step_end=count_step, cancel=cancel
        )
        self.clips = output.frames
        self.facts = {"seed": output.seeds[0], "inference_time_s": time.time() - self.started_at}
        if output.get("actions") is not None:
            self.facts["action"] = _described_actions(output.actions, self.workload.request)

    @property
    def status(self) -> str:
        if self.ended_at is not None:
            return "failed" if self.error else "completed"
        return "queued" if self.started_at is None else "in_progress"

    def described(self) -> dict[str, Any]:
        request, workload = self.workload.request, self.workload
        steps = workload.chunks * (request.num_inference_steps - request.skipped_steps)
        progress = min(_DENOISING_PERCENT, _DENOISING_PERCENT * self.steps_taken // steps)
        height, width = request.output_size or (workload.height, workload.width)
        return {
            "id": self.id,
            "object": "video",
            "model": self.service.model_names[0],
            "prompt": request.prompt[0],
            "status": self.status,
            "progress": 100 if self.status == "completed" else progress,
            "size": f"{width}x{height}",
            "seconds": f"{workload.total_frames / request.fps:g}",
            "fps": request.fps,
            "num_frames": workload.total_frames,
            "created_at": int(self.created_at),
            "completed_at": self.ended_at and int(self.ended_at),
            "expires_at": self.ended_at and int(self.ended_at + self.service.limits.keep_seconds),
            "error": self.error and {"code": self.error.code, "message": self.error.message},
            **(self.facts if self.status == "completed" else {}),
        }

    def stored_bytes(self) -> int:
        on_disk = sum(clip.stat().st_size for clip in self.clips)
        return max(_LEAST_BYTES, on_disk + len(json.dumps(self.described())) + len(repr(self.arguments)))


def _described_actions(actions: Any, request: Any) -> dict[str, Any]:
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
    """Only the event loop calls this."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.jobs: dict[str, VideoJob] = {}  # the oldest first
        self._tasks: dict[str, asyncio.Task[None]] = {}  # of those that have not ended
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        self._sizes: dict[str, int] = {}  # of those that have, in that order

    def start(self, job: VideoJob, held: ExitStack, caller: str) -> None:
        """`held` has the job's input files and its place in the queue, which it needs until it ends."""
        job.caller = caller
        self.jobs[job.id] = job
        self._tasks[job.id] = asyncio.create_task(job.run())
        self._tasks[job.id].add_done_callback(partial(self._ended, job, held))

    def ids_of(self, caller: str) -> list[str]:
        return [job.id for job in self.jobs.values() if job.caller == caller]

    def find(self, job_id: str, caller: str) -> VideoJob:
        """Another caller's job gets the same answer as one that does not exist."""
        if job_id not in self.jobs or self.jobs[job_id].caller != caller:
            raise ApiError(404, "not_found", "There is no such job. It may have expired.")
        return self.jobs[job_id]

    def delete(self, job_id: str) -> None:
        """A running job is cancelled, and its files go once it has stopped."""
        if task := self._tasks.get(job_id):
            del self.jobs[job_id]
            task.cancel()
        else:
            self._remove(job_id)

    async def close(self) -> None:
        for job_id in list(self.jobs):
            self.delete(job_id)
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _ended(self, job: VideoJob, held: ExitStack, _: object) -> None:
        held.close()
        del self._tasks[job.id]
        if job.id not in self.jobs:
            job.results.close()
            return
        limits = self.service.limits
        if job.stored_bytes() > limits.max_stored_bytes and job.clips:
            job.results.close()
            job.clips, job.error = [], ApiError(507, "too_large_to_keep", "The video is larger than this server keeps.")
        self._sizes[job.id] = job.stored_bytes()
        self._expiries[job.id] = asyncio.get_running_loop().call_later(limits.keep_seconds, self._remove, job.id)
        while len(self._sizes) > 1 and sum(self._sizes.values()) > limits.max_stored_bytes:
            self._remove(self._first_to_go())
        self.service.metrics.stored_bytes.set(sum(self._sizes.values()))

    def _first_to_go(self) -> str:
        """The oldest job of the caller that stores the most, so that one caller cannot push out another's results."""
        stored: Counter[str] = Counter()
        for job_id, size in self._sizes.items():
            stored[self.jobs[job_id].caller] += size
        ((caller, _),) = stored.most_common(1)
        return next(job_id for job_id in self._sizes if self.jobs[job_id].caller == caller)

    def _remove(self, job_id: str) -> None:
        self._expiries.pop(job_id).cancel()
        self.service.metrics.stored_bytes.dec(self._sizes.pop(job_id))
        self.jobs.pop(job_id).results.close()
