"""A batch's judge. It scores the files as they were written, so it sees what a trainer will, and can see them again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.tasks import Task
from omni_pipelines.judging.identity import identify_judge
from omni_pipelines.judging.loading import REASONER, load_judge
from omni_pipelines.judging.questions import read_questions
from omni_pipelines.judging.samples import Brief
from omni_pipelines.media.files import json_digest
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.spec.judges import JudgeFunction, Media, require_judgeable, score, source_of


@dataclass(frozen=True)
class JudgeSetup:
    """A judge, or the name by which each machine loads it."""

    judge: str | JudgeFunction
    ask: str | Sequence[str] | None = None
    device: str | None = None  # a GPU if there is one
    digest: str | None = None  # of the judge that the manifest says gave the scores

    def loaded(self) -> Self:
        """This setup with the judge in memory. The reasoner stays a name, since it comes with the model."""
        if not isinstance(self.judge, str) or self.judge == REASONER:
            return self
        device = self.device or ("cuda" if torch.cuda.is_available() else "cpu")
        judge = load_judge(self.judge, ask=self.ask, device=device)
        if self.digest is not None and self.digest != identify_judge(judge)["digest"]:
            raise OSError(f"The judge {self.judge} changed during the batch, or differs between its machines.")
        return replace(self, judge=judge)

    def function(self, pipeline: Callable[[], Any]) -> JudgeFunction:
        """`pipeline` gives the model, and is called only if the judge is its reasoner."""
        judge = self.loaded().judge
        return load_judge(REASONER, ask=self.ask, pipeline=pipeline()) if isinstance(judge, str) else judge

    def identify(self, jobs: Sequence[Job]) -> str:
        """The judge's digest. It raises an error if the judge could not score one of the jobs."""
        judge = self.loaded().judge
        if not isinstance(judge, str):
            prompts, briefing = _briefing(jobs)
            require_judgeable(judge, prompts, **briefing)
            return identify_judge(judge)["digest"]
        # The reasoner's weights are the model's, and with other ones the samples would be rendered again anyway.
        questions = read_questions(self.ask)
        for job in jobs:
            for question in questions:
                question.text_for(Brief(job.arguments["prompt"], job.labels))
        return json_digest([REASONER, [question.template for question in questions]])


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
        return _as_pil(read_image(path, "sample")), None
    video = read_video(path, "sample")
    return [_as_pil(frame) for frame in video.frames()], video.fps


def _as_pil(frame: torch.Tensor) -> Image.Image:
    return Image.fromarray(frame.float().round().byte().permute(1, 2, 0).contiguous().numpy())
