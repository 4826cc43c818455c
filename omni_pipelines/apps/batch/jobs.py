"""Turns rows into validated jobs, each with its pipeline, seed and file name. The result is deterministic."""

import glob
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from omni_pipelines.apps.batch import framework, names, templates
from omni_pipelines.apps.batch.columns import COLUMNS, TEMPLATES, column_of, read_cells
from omni_pipelines.apps.batch.input_files import InputFiles, map_inputs
from omni_pipelines.apps.batch.job_files import Row, read_rows
from omni_pipelines.apps.batch.rows import Written, multiplied_out, read_row
from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, PathLike
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.modes import mode_for, parameters_of, request_class, suffixes_of
from omni_pipelines.spec.resolve import layered, resolve, with_size_in_pixels
from omni_pipelines.spec.values import tier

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
    labels: dict[str, Any] = field(default_factory=dict)  # the row's columns that are no settings
    has_default_seed: bool = field(default=False, compare=False)  # one that was made from its prompt

    def as_row(self) -> dict[str, Any]:
        """A row that gives this job again."""
        return {"name": self.name, "pipeline": self.pipeline, **self.arguments, **self.labels}


def load_jobs(sources: "Source | Iterable[Source]", *, allow_urls: bool = False, **defaults: Any) -> list[Job]:
    """Read and check every job, without loading weights.

    Args:
        sources: A job file, a glob, a dict of one job's columns, a DataFrame, or any iterable of those.
        allow_urls: Download the inputs that jobs name by an http or https URL.
        defaults: Values for the columns that a job leaves out, such as `width=512` or a `prompt_template`.
    """
    resolver = _Resolver(defaults, allow_urls)
    is_single = isinstance(sources, str | os.PathLike | Mapping | Job) or _is_data_frame(sources)
    all_sources: Any = [sources] if is_single else sources
    faults = []
    for source, folder in _expand(all_sources):
        try:
            needs_prompt = "prompt_template" not in resolver.templates
            rows = read_rows(source, needs_prompt=needs_prompt) if isinstance(source, Path) else [source]
            for row in rows:
                try:
                    for one in multiplied_out(row) if isinstance(row, Row) else [row]:
                        resolver.add(one, InputFiles(folder, allow_urls))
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
    resolver.warn()
    return list(resolver.jobs.values())


def _is_data_frame(source: Any) -> bool:
    return hasattr(source, "itertuples")


def _expand(sources: Iterable[Any]) -> Iterator[tuple[Job | Row | Path, Path]]:
    """Rows and files, each with the folder that its relative paths are resolved against."""
    seen = set()
    for number, source in enumerate(sources, 1):
        if isinstance(source, Job):
            yield source if source.place else replace(source, place=f"job {number}"), Path()
        elif isinstance(source, Mapping):
            yield Row(f"job {number}", source), Path()
        elif _is_data_frame(source):
            columns = list(source.columns)
            for label, *values in source.itertuples(name=None):  # Unlike `iterrows`, this keeps each column's type.
                yield Row(f"row {label}", dict(zip(columns, values, strict=True))), Path()
        elif not isinstance(source, str | os.PathLike):
            raise TypeError(f"A job should be a file, a mapping of columns or a Job (got {type(source).__name__}).")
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
    def __init__(self, defaults: Mapping[str, Any], allow_urls: bool) -> None:
        self.templates = {name: defaults[name] for name in TEMPLATES if defaults.get(name) is not None}
        settings = {name: value for name, value in defaults.items() if name not in TEMPLATES}
        self.defaults = InputFiles(Path(), allow_urls).resolved(_read_defaults(settings))
        self.unused = self.defaults.keys() - {"pipeline", "count"}
        self.content_of = cache(names.file_digest)
        self.jobs: dict[str, Job] = {}  # by case-folded stem, since some file systems ignore case
        self.repeats: Counter[str] = Counter()
        self.checked: set[str] = set()
        self.label_names: dict[str, None] = {}  # in order of appearance
        self.doubts: dict[str, str] = {}  # the place where each first came up

    def add(self, source: Row | Job, files: InputFiles) -> None:
        written = self._read(source, files)
        own = written.own
        stem, suffix = _split(own.pop("name", ""))
        stated_mode = own.pop("pipeline", None)
        mode = stated_mode or self.defaults.get("pipeline") or self._mode(own, suffix)
        count = own.pop("count", self.defaults.get("count", 1))
        for name in written.inherited - parameters_of(mode):
            own.pop(name, None)
        usual_shape = "image" if stated_mode == "image" else "video"  # for a `resolution` without an `aspect_ratio`
        arguments = self._arguments(mode, written, usual_shape)
        self._check(mode, arguments, suffix, count)

        # Identical rows ask for several samples, so their seeds count up. Rows that differ in a setting share a seed.
        by_content = map_inputs(with_size_in_pixels(usual_shape, own), lambda _, path: self.content_of(path))
        identity = names.digest(json.dumps([mode, by_content], sort_keys=True))
        earlier = self.repeats[identity]
        self.repeats[identity] += count
        seed = arguments.pop("seed", -1)
        has_default_seed = seed == -1 or (isinstance(source, Job) and source.has_default_seed)
        if seed == -1:
            seed = first_seed_of(arguments["prompt"]) + earlier
        elif "seed" not in own:
            seed += earlier

        for copy in range(count):
            if written.name_awaits_seed:
                name = names.safe_path(templates.with_seed(stem, seed + copy))
            elif stem:
                name = names.safe_path(stem)
                if count > 1:
                    name += f"-{copy + 1}"
            else:
                name = names.stem_for(arguments["prompt"], identity)
                number = earlier + copy + 1
                if number > 1:
                    name += f"-{number}"
            self._require_free(name, source.place)
            settings = {"prompt": arguments["prompt"], "seed": seed + copy} | dict(sorted(arguments.items()))
            file_name = name + (suffix or suffixes_of(mode)[0])
            self.jobs[name.casefold()] = Job(file_name, mode, settings, source.place, written.labels, has_default_seed)

    def _require_free(self, name: str, place: str) -> None:
        if other := self.jobs.get(name.casefold()):
            advice = " A `name_template` gives each job of a grid its own." if other.place == place else ""
            raise ValueError(f"The name {name!r} is taken by {other.place}.{advice}")
        *folders, _ = name.casefold().split("/")
        for folder in folders:
            if folder.endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".json", ".jsonl", ".html")):
                raise ValueError(f"The folder {folder!r} in `name` could be taken for a file. Leave its suffix out.")

    def warn(self) -> None:
        if self.label_names:
            listed = ", ".join(repr(name[:60]) for name in self.label_names)
            warnings.warn(f"These columns are no settings, and are kept as labels: {listed}.", stacklevel=3)
        for doubt, place in self.doubts.items():
            warnings.warn(f"{place}: {doubt}", stacklevel=3)

    def _read(self, source: Row | Job, files: InputFiles) -> Written:
        if isinstance(source, Job):  # Its labels and doubts were named when it was loaded.
            row = Row(source.place, replace(source, labels={}).as_row())
            return read_row(row, files, {}, has_default_pipeline=True)._replace(labels=source.labels)
        written = read_row(source, files, self.templates, has_default_pipeline="pipeline" in self.defaults)
        self.label_names |= dict.fromkeys(written.labels)
        for doubt in written.doubts:
            self.doubts.setdefault(doubt, source.place)
        return written

    def _arguments(self, mode: str, written: Written, usual_shape: str) -> dict[str, Any]:
        defaults = {name: value for name, value in self.defaults.items() if name in parameters_of(mode)}
        if mode == "image" and not self._works_on_default_image(written.own):
            defaults.pop("image", None)
        self.unused -= defaults.keys()
        if mode == "action" and "resolution" in written.own:
            written.own.setdefault("resolution_tier", tier(written.own.pop("resolution")))
        arguments = layered(written.implied, defaults, written.own)
        if mode == "image":  # Drop `num_frames=1` and `enable_sound=False`, which only say that it is an image.
            arguments = {name: value for name, value in arguments.items() if _STILL.get(name) != value}

        # Without a `resolution` the size depends on the checkpoint, and the shape may be that of an input.
        if "resolution" in arguments and not _takes_shape_from_input(mode, arguments):
            return with_size_in_pixels(usual_shape if "resolution" in written.own else mode, arguments)
        return arguments

    def _works_on_default_image(self, own: dict[str, Any]) -> bool:
        """A default `image` is the first frame of a batch's clips. Its pictures take it only if they are told to."""
        redraws = not (self.defaults | own).keys().isdisjoint(("strength", "mask_image"))
        return redraws or self.defaults.get("pipeline") == "image"

    def _mode(self, own: dict[str, Any], suffix: str) -> str:
        """Infers the pipeline. An image suffix in the job's name outranks defaults that apply only to clips."""
        given = own if suffix in (".png", ".jpg", ".jpeg") else self.defaults | own
        telling = [name for name, value in given.items() if _STILL.get(name) != value]
        return mode_for(telling, suffix)

    def _check(self, mode: str, arguments: dict[str, Any], suffix: str, count: int) -> None:
        if "prompt" not in arguments:
            raise ValueError("There is no `prompt`, or it is empty.")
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


def _takes_shape_from_input(mode: str, arguments: Mapping[str, Any]) -> bool:
    is_edit = mode == "image" and "image" in arguments
    works_on_clip = mode == "transfer" or "strength" in arguments or "extend_by" in arguments
    return (is_edit or works_on_clip) and "aspect_ratio" not in arguments


def first_seed_of(prompt: str) -> int:
    return int(names.digest(prompt)[:7], 16)


def _read_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    for name in defaults:
        if column_of(name) not in COLUMNS:
            raise ValueError(f"`{name}` is not a column, so it cannot have a default.{suggestion(name, COLUMNS)}")
        if column_of(name) in (*framework.COLUMNS, "defaults_file", "grid"):
            raise ValueError(f"`{name}` depends on the job, so it cannot have a default. Use our own columns.")
    values = read_cells(defaults).values
    if "name" in values:
        raise ValueError("`name` cannot have a default, since names have to differ.")
    return values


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
