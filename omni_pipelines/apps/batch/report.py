"""What a batch tells its caller, after each job and at its end."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.store.attempts import rejected_name
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, Entries, Entry
from omni_pipelines.apps.batch.store.sheet import SHEET, label_text

_SHOWN_VALUES = 8  # of each label
_SHOWN_WIDTH = 48


@dataclass(frozen=True)
class JobResult:
    """What `progress` is called with."""

    job: Job
    files: list[Path]
    """The job's files. There are none if it failed or was rejected."""
    error: str | None
    """Why the job or its judge failed."""
    done: int
    """The jobs that have ended so far, including those of earlier runs."""
    total: int
    score: float | None = None
    """The score of the sample that was kept."""
    is_rejected: bool = False
    """Whether none of the job's attempts passed."""


class Yield(NamedTuple):
    """What a filter has left of the jobs that share a label's value."""

    kept: int = 0
    jobs: int = 0
    samples: int = 0  # that were rendered for them, with the rejected ones


@dataclass(frozen=True)
class BatchReport:
    """What `render_batch` returns. A shard reports only its own jobs."""

    folder: Path
    rendered: list[Path]
    """The files that this run rendered and kept."""
    skipped: list[Path]
    """The files that an earlier run had rendered."""
    failed: dict[str, str]
    """The reason for each failure, by file name."""
    pruned: list[Path] = field(default_factory=list)
    """The files that `prune` removed."""
    pruning_waits: bool = False
    """Whether `prune` did nothing, because a job has failed or another shard is not done."""
    rejected: list[Path] = field(default_factory=list)
    """The best attempt of each job that never passed."""
    scores: dict[str, float] = field(default_factory=dict)
    """The score of each kept sample, by file name."""
    yields: dict[str, dict[Any, Yield]] = field(default_factory=dict)
    """In a curated batch, `yields[label][value]` counts the `kept` samples, the `jobs` and all their `samples`.
    The printed table has the eight values of each label that lost most."""

    def __repr__(self) -> str:
        counts = f"{len(self.rendered)} rendered, {len(self.skipped)} already done, "
        if self.rejected or self.scores:
            counts += f"{len(self.rejected)} rejected, "
        counts += f"{len(self.failed)} failed"
        if self.pruned:
            counts += f", {len(self.pruned)} removed"
        if self.pruning_waits:
            counts += ". Nothing is removed until every job is done"
        return "\n".join([f"{counts}. See {self.folder / SHEET}", *_yield_table(self.yields)])


def read_report(folder: Path, jobs: Sequence[Job], rendered: Container[str], failed: dict[str, str]) -> BatchReport:
    """`rendered` names the jobs that this run has made a sample for."""
    report = BatchReport(folder, [], [], failed)
    yields: dict[str, dict[Any, Yield]] = defaultdict(lambda: defaultdict(Yield))
    is_curated = False
    with Entries(folder) as entries:
        for job in jobs:
            entry = entries.get(job.name)
            is_kept = entry.get("status") == "done" and job.name not in failed
            if is_kept:
                (report.rendered if job.name in rendered else report.skipped).append(folder / job.name)
            if is_kept and "score" in entry:
                report.scores[job.name] = entry["score"]
            if entry.get("status") == "rejected" and job.name not in failed:
                report.rejected.append(folder / _best_attempt(entry))

            is_curated |= "score" in entry or "rejected" in entry
            samples = len(entry.get("rejected", [])) + (entry.get("status") in HAS_SAMPLE)
            for label, value in job.labels.items():
                key = json.dumps(value, ensure_ascii=False) if isinstance(value, list | Mapping) else value
                so_far = yields[label][key]
                yields[label][key] = Yield(so_far.kept + is_kept, so_far.jobs + 1, so_far.samples + samples)
    if is_curated:
        report.yields.update({label: dict(values) for label, values in yields.items()})
    return report


def _best_attempt(entry: Entry) -> str:
    best = max(entry["rejected"], key=lambda sample: (not sample.get("by_hand"), sample.get("score", 0)))
    return rejected_name(entry["file"], best)


def _yield_table(yields: Mapping[str, Mapping[Any, Yield]]) -> Iterator[str]:
    """Each label's values that lost most. A label that has another value in every job shows no skew."""
    rows = []
    for label, values in yields.items():
        if all(counts.jobs == 1 for counts in values.values()):
            continue
        ranked = sorted(values.items(), key=lambda item: _loss_order(item[1]))
        for value, (kept, jobs, samples) in ranked[:_SHOWN_VALUES]:
            rows.append((_one_line(label_text(label, value)), f"{kept} of {jobs}", str(samples)))
        if hidden := ranked[_SHOWN_VALUES:]:
            kept, jobs, samples = map(sum, zip(*(counts for _, counts in hidden), strict=True))
            rows.append((_one_line(f"{label}: {len(hidden)} others"), f"{kept} of {jobs}", str(samples)))
    if rows:
        rows.insert(0, ("Label", "Kept", "Samples"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield from (f"{row[0]:<{widths[0]}}  {row[1]:>{widths[1]}}  {row[2]:>{widths[2]}}" for row in rows)


def _loss_order(counts: Yield) -> tuple[float, float]:
    return counts.kept / counts.jobs, -counts.samples / counts.jobs


def _one_line(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text[: _SHOWN_WIDTH + 1])
    return printable if len(printable) <= _SHOWN_WIDTH else printable[: _SHOWN_WIDTH - 3] + "..."
