"""Splits a batch into shards that separate processes render, such as the tasks of a Slurm array."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.groups import shape_of
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.spec.errors import ArgumentError


class Shard(NamedTuple):
    number: int  # from 1
    total: int

    @classmethod
    def parse(cls, given: Any) -> "Shard":
        """From "2/8" or (2, 8)."""
        text = "/".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if match is None or not 1 <= int(match[1]) <= int(match[2]):
            raise ArgumentError("`shard` should be I/N with I from 1 to N, such as 2/8 (got {!r}).", given)
        return cls(int(match[1]), int(match[2]))

    @property
    def tag(self) -> str:
        return f"shard-{self.number}-of-{self.total}"

    def select(self, jobs: Sequence[Job]) -> list[Job]:
        """Jobs of one shape are dealt out in turn, so that the shards get equal numbers of cheap and costly ones."""
        by_shape: dict[str, list[int]] = {}
        for index, job in enumerate(jobs):
            by_shape.setdefault(shape_of(job), []).append(index)
        dealt = [index for indexes in by_shape.values() for index in indexes]
        return [jobs[index] for index in sorted(dealt[self.number - 1 :: self.total])]
