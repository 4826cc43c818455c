"""What a replica is asked to do, and what it answers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.spec.judges import source_of
from omni_pipelines.spec.modes import input_paths


class Outcome(NamedTuple):
    job: Job
    files: dict[str, bytes] = {}
    settings: dict[str, Any] | None = None
    error: str | None = None
    scored: str | None = None  # the file that the judge was given, if the task was to score
    score: float | None = None


class Task(NamedTuple):
    """Jobs to render in one call, or whose finished samples to score in one."""

    jobs: list[Job]
    samples: Mapping[str, str] = {}  # the path of each job's file to score, by the job's name
    deaths: int = 0  # of the Ray workers that were given it

    def halves(self) -> list["Task"]:
        middle = (len(self.jobs) + 1) // 2
        return [self._replace(jobs=self.jobs[:middle]), self._replace(jobs=self.jobs[middle:])]

    def failure(self, reason: str) -> Outcome:
        """For a task of one job."""
        (job,) = self.jobs
        return Outcome(job, error=reason, scored=self.samples.get(job.name))

    def paths(self) -> set[str]:
        """The files that it reads."""
        if not self.samples:
            return {path for job in self.jobs for path in input_paths(job.arguments).values()}
        sources = {source_of(job.arguments) for job in self.jobs} - {None}
        return sources | {self.samples[job.name] for job in self.jobs}
