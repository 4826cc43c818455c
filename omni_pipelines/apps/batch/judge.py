"""A batch's judge. It scores the files as they were written, so it sees what a trainer will, and can see them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.tasks import Task
from omni_pipelines.judging.identity import identify_judge
from omni_pipelines.judging.loading import REASONER, load_judge
from omni_pipelines.judging.samples import as_pil
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.judges import JudgeFunction, Media, require_judgeable, score, source_of


@dataclass(frozen=True)
class JudgeSetup:
    """A judge, or the name by which each replica loads it."""

    judge: str | JudgeFunction
    ask: str | Sequence[str] | None
    device: str | None  # a GPU if there is one
    digest: str  # of the judge that the manifest says gave the scores

    def load(self, model: Callable[[], Any]) -> JudgeFunction:
        """`model` gives the pipeline, and is called only if the judge is its reasoner."""
        if not isinstance(self.judge, str):
            return self.judge
        if self.judge == REASONER:
            return load_judge(REASONER, ask=self.ask, pipeline=model())
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        judge = load_judge(self.judge, ask=self.ask, device=device)
        if identify_judge(judge)["digest"] != self.digest:
            raise OSError(f"The judge {self.judge} changed during the batch, or differs between its machines.")
        return judge


def require_judgeable_jobs(judge: JudgeFunction, jobs: Sequence[Job]) -> None:
    prompts, briefing = _briefing(jobs)
    require_judgeable(judge, prompts, **briefing)


def scores_of(judge: JudgeFunction, task: Task) -> list[float]:
    samples, rates = zip(*(_read_sample(job, Path(task.samples[job.name])) for job in task.jobs), strict=True)
    prompts, briefing = _briefing(task.jobs)
    return score(judge, samples, prompts, fps=rates, **briefing)


def _briefing(jobs: Sequence[Job]) -> tuple[list[str], dict[str, Any]]:
    """What a judge is told of the samples. The prompt is the job's own, and not an upsampled caption."""
    briefing = {"labels": [job.labels for job in jobs], "sources": [source_of(job.arguments) for job in jobs]}
    return [job.arguments["prompt"] for job in jobs], briefing


def _read_sample(job: Job, path: Path) -> tuple[Media, float | None]:
    """The image, or the video's frames and their rate."""
    if job.pipeline == "image":
        return as_pil(read_image(path, "sample")), None
    video = read_video(path, "sample")
    return [as_pil(frame) for frame in video.frames()], video.fps
