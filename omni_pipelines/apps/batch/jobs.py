"""Turns rows into validated jobs, each with its pipeline, seed and file name. The result is deterministic."""

import glob
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from omni_pipelines.apps.batch import framework, names
from omni_pipelines.apps.batch.columns import column_of, find_file, is_note, map_inputs, read_values, with_files
from omni_pipelines.apps.batch.job_files import Row, read_rows
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, PathLike
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.modes import mode_for, parameters_of, request_class, suffixes_of
from omni_pipelines.spec.resolve import resolve

Source: TypeAlias = "PathLike | Mapping[str, Any] | Job"
_STILL = {"num_frames": 1, "enable_sound": False}
_SHOWN_FAULTS = 20


class JobFileError(ValueError):
    """Lists what is wrong with the jobs, each fault with its file and line."""


@dataclass(frozen=True, slots=True)
class Job:
    """One sample: `pipeline` is called with `arguments`, and the result is saved as `name`."""

    name: str
    pipeline: str
    arguments: dict[str, Any]
    place: str = field(default="", compare=False)

    def as_row(self) -> dict[str, Any]:
        """A row that gives this job again."""
        return {"name": self.name, "pipeline": self.pipeline, **self.arguments}


def load_jobs(sources: "Source | Iterable[Source]", **defaults: Any) -> list[Job]:
    """Read and check every job, without loading weights.

    Args:
        sources: A job file, a glob, a dict of one job's columns, or a list of those.
        defaults: Values for the columns that a job leaves out, such as `width=512`.
    """
    resolver = _Resolver(defaults)
    if isinstance(sources, str | os.PathLike | Mapping | Job):
        sources = [sources]
    faults = []
    for source, folder in _expand(sources):
        try:
            rows = [source] if isinstance(source, Row) else read_rows(source)
            for row in rows:
                try:
                    resolver.add(row, folder)
                except ValueError as error:
                    faults.append(f"{row.place}: {error}")
        except ValueError as error:
            faults.append(str(error))
    if faults:
        lines = faults[:_SHOWN_FAULTS]
        if len(faults) > _SHOWN_FAULTS:
            lines.append(f"... and {len(faults) - _SHOWN_FAULTS} more.")
        raise JobFileError("\n".join(lines))
    if not resolver.jobs:
        raise JobFileError("There are no jobs.")
    if resolver.unused:
        raise JobFileError(f"The default `{min(resolver.unused)}` applies to none of these jobs' pipelines.")
    return list(resolver.jobs.values())


def _expand(sources: Iterable[Any]) -> Iterator[tuple[Row | Path, Path]]:
    """Rows and files, each with the folder that its relative paths are resolved against."""
    seen = set()
    for number, source in enumerate(sources, 1):
        if isinstance(source, Job):
            yield Row(source.place or f"job {number}", source.as_row()), Path()
        elif isinstance(source, Mapping):
            yield Row(f"job {number}", source), Path()
        else:
            pattern = os.path.expanduser(source)  # noqa: PTH111
            matches = [pattern]
            if not os.path.isfile(pattern):  # noqa: PTH113
                matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
            files = [Path(match) for match in matches if Path(match).is_file()]
            if not files:
                raise FileNotFoundError(f"No job file matches {str(source)[:200]!r}.")
            for file in files:
                if file.resolve() not in seen:
                    seen.add(file.resolve())
                    yield file, file.parent


class _Resolver:
    def __init__(self, defaults: Mapping[str, Any]) -> None:
        theirs = {column_of(name) for name in defaults} & framework.COLUMNS.keys()
        if theirs:
            raise ValueError(f"`{min(theirs)}` depends on the job, so it cannot have a default. Use our own columns.")
        self.content_of = cache(names.file_digest)
        self.defaults = with_files(read_values(defaults.items()), Path())
        if "name" in self.defaults:
            raise ValueError("`name` cannot have a default, since names have to differ.")
        self.unused = self.defaults.keys() - {"pipeline", "count"}
        self.jobs: dict[str, Job] = {}  # by case-folded stem, since some file systems ignore case
        self.repeats: Counter[str] = Counter()
        self.checked: set[str] = set()

    def add(self, row: Row, folder: Path) -> None:
        written = _written(row, folder)
        stem, suffix = _split(written.pop("name", ""))
        own = with_files(written, folder)
        mode = own.pop("pipeline", None) or self.defaults.get("pipeline") or self._mode(own, suffix)
        count = own.pop("count", self.defaults.get("count", 1))
        arguments = {name: value for name, value in self.defaults.items() if name in parameters_of(mode)}
        self.unused -= arguments.keys()
        arguments |= own
        if mode == "image":  # Drop `num_frames=1` and `enable_sound=False`, which only say that it is an image.
            arguments = {name: value for name, value in arguments.items() if _STILL.get(name) != value}
        self._check(mode, arguments, suffix, count)

        # Identical rows ask for several samples, so their seeds count up. Rows that differ in a setting share a seed.
        by_content = map_inputs(own, lambda _, path: self.content_of(path))
        identity = names.digest(json.dumps([mode, by_content], sort_keys=True))
        earlier = self.repeats[identity]
        self.repeats[identity] += count
        seed = arguments.pop("seed", -1)
        if seed == -1:
            seed = int(names.digest(arguments["prompt"])[:7], 16) + earlier
        elif "seed" not in own:
            seed += earlier

        for copy in range(count):
            if stem:
                name = names.safe_stem(stem)
                if count > 1:
                    name += f"-{copy + 1}"
            else:
                name = names.stem_for(arguments["prompt"], identity)
                number = earlier + copy + 1
                if number > 1:
                    name += f"-{number}"
            if other := self.jobs.get(name.casefold()):
                raise ValueError(f"The name {name!r} is taken by {other.place}.")
            settings = {"prompt": arguments["prompt"], "seed": seed + copy} | dict(sorted(arguments.items()))
            file_name = name + (suffix or suffixes_of(mode)[0])
            self.jobs[name.casefold()] = Job(file_name, mode, settings, row.place)

    def _mode(self, own: dict[str, Any], suffix: str) -> str:
        """Infers the pipeline. An image suffix in the job's name outranks defaults that apply only to clips."""
        given = own if suffix in (".png", ".jpg", ".jpeg") else self.defaults | own
        telling = [name for name, value in given.items() if _STILL.get(name) != value]
        return mode_for(telling, suffix)

    def _check(self, mode: str, arguments: dict[str, Any], suffix: str, count: int) -> None:
        if "prompt" not in arguments:
            raise ValueError("There is no `prompt`.")
        if count < 1:
            raise ValueError(f"`count` should be at least 1 (got {count}).")
        require_within("jobs", len(self.jobs) + count, "With this `count`, the batch")
        if not -1 <= arguments.get("seed", 0) <= 2**63 - count:
            raise ValueError(f"`seed` should be from 0 to 2**63 - 1 (got {arguments['seed']}).")
        if suffix and suffix not in suffixes_of(mode):
            raise ValueError(f"The `name` of this {mode} job cannot end in {suffix}.")
        # Jobs that differ only in their prompts and seed are validated once.
        shared = arguments | {"prompt": "", "negative_prompt": "", "seed": 0}
        key = repr((mode, shared))
        if key not in self.checked:
            if unfit := arguments.keys() - parameters_of(mode):
                raise ValueError(f"`{min(unfit)}` does not apply to {mode} generation.")
            resolve(request_class(mode), shared)
            self.checked.add(key)


def _written(row: Row, folder: Path) -> dict[str, Any]:
    """The row's typed values, on top of those of its `defaults_file` if it has one."""
    cells = {"prompt": row.cells} if isinstance(row.cells, str) else row.cells
    if not isinstance(cells, Mapping):
        raise ValueError(f"A job should be a prompt or an object with a `prompt` (got {ascii(cells)[:60]}).")
    if "defaults_file" not in cells:
        return read_values(cells.items())
    defaults_path = find_file("defaults_file", cells["defaults_file"], folder)
    default_rows = list(read_rows(Path(defaults_path)))
    if len(default_rows) != 1 or not isinstance(default_rows[0].cells, Mapping):
        raise ValueError("`defaults_file` should hold one object.")
    merged = {}
    for key, value in [*default_rows[0].cells.items(), *cells.items()]:
        if not is_note(key):
            merged[column_of(str(key))] = (key, value)
    return read_values(pair for name, pair in merged.items() if name != "defaults_file")


def _split(name: str) -> tuple[str, str]:
    """Splits a name into its stem and the suffix that chooses the format. Other dots are part of the name."""
    stem, dot, ending = name.rpartition(".")
    suffix = f"{dot}{ending.lower()}"
    if suffix in (".mov", ".webm", ".mkv", ".avi", ".tif", ".tiff", ".bmp", ".avif"):
        formats = ", ".join(sorted({*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}))
        raise ValueError(f"`name` ends in {suffix}. The formats are {formats}.")
    if suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
        return stem, suffix
    return name, ""
