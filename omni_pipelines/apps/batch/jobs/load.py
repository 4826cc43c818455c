"""Turns rows into validated jobs, each with its pipeline, seed and file name. The result is deterministic."""

import glob
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import omni_pipelines
from omni_pipelines.apps.batch import names
from omni_pipelines.apps.batch.jobs import grids, templates
from omni_pipelines.apps.batch.jobs.each import SourceFile, paths_with_fields, source_files, with_defaults
from omni_pipelines.apps.batch.jobs.input_files import InputFiles, map_adapters, map_inputs
from omni_pipelines.apps.batch.jobs.job import Job, first_seed_of
from omni_pipelines.apps.batch.jobs.job_files import read_rows
from omni_pipelines.apps.batch.jobs.rows import ParsedRow, cells_of, read_row
from omni_pipelines.dialects import framework
from omni_pipelines.dialects.columns import COLUMNS, TEMPLATES, column_of, columns_of, read_cells
from omni_pipelines.dialects.tables import Row, fault_report
from omni_pipelines.media.files import digest_of, file_digest
from omni_pipelines.spec.arguments import suggestion
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, PathLike
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.modes import mode_for, parameters_of, request_class, suffixes_of
from omni_pipelines.spec.prompts import json_object
from omni_pipelines.spec.resolve import layered, resolve, with_size_in_pixels
from omni_pipelines.spec.values import tier

Source: TypeAlias = "PathLike | Mapping[str, Any] | Job"
_STILL = {"num_frames": 1, "enable_sound": False}
_WEB_UI_INFO = re.compile(r"\bNegative prompt:|\nSteps: \d+, ")


class JobFileError(ArgumentError):
    """Lists what is wrong with the jobs, each fault with its file and line."""


def load_jobs(
    sources: "Source | Iterable[Source] | None" = None,
    *,
    each: PathLike | None = None,
    allow_urls: bool = False,
    **defaults: Any,
) -> list[Job]:
    """Read and check every job, without loading weights. Each fault is reported with its file and line.

    A job without a `name` is named after its prompt and a hash of its row, so rows can be added or moved. Editing such
    a row makes a new file and keeps the old one. Characters that a path cannot hold become `_`, a name never leaves
    the output folder, and two jobs with one name are an error.

    A job without a `seed`, or with -1, gets one from its prompt. So a sweep over a setting shares a seed, and equal
    rows count up. A finished file keeps its seed when rows are added or removed. A grid's values may be any iterable.

    Args:
        sources: A job file, a glob, a dict of one job's columns, a DataFrame, or any iterable of those.
        each: A glob or a folder. Every job is made once for each of its files, and then `sources` may be left out.
            A job without a prompt takes the file's caption: `a.txt`, `a.caption` or `a.json` for `a.mp4`, or
            `a.mp4.txt` and so on, or else its row in the nearest `metadata.jsonl` above it, which a finished batch has.
            The default name and seed follow from the file's name too, and the label `source_file` is its path from the
            first wildcard on. Hidden files and a batch's `rejected/` and `kept/` are skipped, and so are captions and
            tables if the glob also matches images, videos or audio.
        allow_urls: Download the inputs that jobs name by an http or https URL. Each is fetched once, to
            `assets/omni-pipelines` in Hugging Face's cache. Delete it there to fetch it again.
        defaults: Values for the columns that a job leaves out, such as `width=512` or a `prompt_template`.
    """
    resolver = _Resolver(defaults, allow_urls, [] if each is None else source_files(each))
    if sources is None:
        sources = [] if each is None else {}
    is_single = isinstance(sources, str | os.PathLike | Mapping | Job) or _is_data_frame(sources)
    if report := fault_report(resolver.add_all([sources] if is_single else sources)):
        raise JobFileError("{}", report)
    if not resolver.jobs:
        raise JobFileError("There are no jobs.")
    if resolver.unused:
        raise JobFileError("The default `{}` applies to none of these jobs' pipelines.", min(resolver.unused))
    for name, place in resolver.ignored.items():
        warnings.warn(f"{place}: As in cosmos-framework, `{name}` has no effect on a job of this kind.", stacklevel=2)
    return list(resolver.jobs.values())


def _is_data_frame(source: Any) -> bool:
    return hasattr(source, "itertuples")


def _job_files(source: PathLike) -> list[Path]:
    pattern = os.path.expanduser(source)  # noqa: PTH111
    if os.path.isfile(pattern):  # noqa: PTH113
        return [Path(pattern)]
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if files := [Path(match) for match in matches if Path(match).is_file()]:
        return files
    raise FileNotFoundError(f"No job file matches {str(source)[:200]!r}.")


def _data_frame_rows(frame: Any) -> Iterator[Row]:
    columns = list(frame.columns)
    if len(set(columns)) < len(columns):
        raise JobFileError("The DataFrame has the column {!r} twice.", Counter(columns).most_common(1)[0][0])
    for label, *values in frame.itertuples(name=None):  # Unlike `iterrows`, this keeps each column's type.
        yield Row(f"row {label}", dict(zip(columns, values, strict=True)), header_place="The DataFrame")


class _Resolver:
    def __init__(self, defaults: Mapping[str, Any], allow_urls: bool, source_files: list[SourceFile]) -> None:
        self.allow_urls = allow_urls
        self.source_files = source_files
        self.templates = {name: defaults[name] for name in TEMPLATES if defaults.get(name) is not None}
        self.templated = templates.templated_columns(self.templates)
        self.per_file = paths_with_fields(defaults) if source_files else {}
        settings = {name: value for name, value in defaults.items() if name not in {*TEMPLATES, *self.per_file}}
        self.defaults = InputFiles(Path(), allow_urls).resolved(_read_defaults(settings))
        self.unused = self.defaults.keys() - {"pipeline", "count"}
        self.content_of = cache(file_digest)
        self.adapter_content_of = cache(_adapter_by_content)
        self.jobs: dict[str, Job] = {}  # by case-folded stem, since some file systems ignore case
        self.files_read: set[Path] = set()
        self.repeats: Counter[str] = Counter()
        self.checked: set[str] = set()
        self.ignored: dict[str, str] = {}  # the place where each of cosmos-framework's idle keys first came up
        self.filled_characters = 0

    def add_all(self, sources: Any) -> Iterator[object]:
        """Adds the sources' jobs, and yields their faults. So do the three methods below."""
        for number, source in enumerate(sources, 1):
            if isinstance(source, Job):
                yield from self._add_job(source, source.place or f"job {number}")
            elif isinstance(source, Mapping):
                yield from self._add_rows([Row(f"job {number}", source)])
            elif _is_data_frame(source):
                yield from self._add_rows(list(_data_frame_rows(source)))
            elif isinstance(source, str | os.PathLike):
                for file in _job_files(source):
                    yield from self._add_file(file)
            else:
                raise TypeError(f"A job should be a file, a mapping of columns or a Job (got {type(source).__name__}).")

    def _add_job(self, job: Job, place: str) -> Iterator[object]:
        if self.source_files:
            raise JobFileError("`each` needs job files or rows. A `Job` has its inputs and its name already.")
        cells = replace(job, labels={}).as_row()
        try:
            parsed = read_row(cells, None, frozenset(), allow_urls=self.allow_urls, default_pipeline=job.pipeline)
            self._add(parsed._replace(labels=job.labels), place, has_default_seed=job.has_default_seed)
        except ValueError as error:
            yield Message("{}: {}", place, error)

    def _add_file(self, file: Path) -> Iterator[object]:
        if file.resolve() in self.files_read:
            return
        self.files_read.add(file.resolve())
        try:
            rows = read_rows(file, needs_prompt="prompt_template" not in self.templates and not self.source_files)
        except ValueError as error:
            yield error
        else:
            yield from self._add_rows(rows, file)

    def _add_rows(self, rows: list[Row], file: Path | None = None) -> Iterator[object]:
        templated = self.templated  # A column that one row's template uses is a label in the rows beside it too.
        for row in rows:
            with suppress(ValueError):  # The row's fault is named when it is added.
                templated |= templates.templated_columns(templates.own_templates(cells_of(row)))
        if fault := _header_fault(rows, templated):
            yield fault
            return
        sources: list[SourceFile | None] = [*self.source_files] or [None]
        for row in rows:
            said = set()  # A row's own fault would come again with each of its files.
            for source in sources:
                place = row.place if source is None else f"{row.place}, for {source.name}"
                try:
                    self._add_row(row, source, place, file, templated)
                except ValueError as error:
                    if str(error) in said:
                        break
                    said.add(str(error))
                    yield Message("{}: {}", place, error)

    def _add_row(
        self, row: Row, source: SourceFile | None, place: str, file: Path | None, templated: frozenset[str]
    ) -> None:
        given = cells_of(row)
        default_pipeline = self.defaults.get("pipeline")
        for point in grids.grid_rows(given):
            if source is not None:
                point = with_defaults(point, self.per_file)
                point = source.added_to(point, self.templates, has_default_prompt="prompt" in self.defaults)
            cells, name_awaits_seed = templates.filled(point, self.templates)
            used = templated | templates.templated_columns(templates.own_templates(point))  # They may be a grid's axis.
            parsed = read_row(cells, file, used, allow_urls=self.allow_urls, default_pipeline=default_pipeline)
            if cells is not given:
                self._count_filled(parsed)
            for name in parsed.ignored:
                self.ignored.setdefault(name, row.place)
            self._add(parsed, place, source, name_awaits_seed=name_awaits_seed)

    def _count_filled(self, parsed: ParsedRow) -> None:
        """A small file can make a long text for each of many jobs."""
        texts = [parsed.own.get("prompt", ""), parsed.own.get("negative_prompt", ""), *parsed.labels.values()]
        self.filled_characters += sum(len(str(text)) for text in texts)
        require_within("filled_characters", self.filled_characters, "The batch")

    def _add(
        self,
        parsed: ParsedRow,
        place: str,
        source: SourceFile | None = None,
        *,
        has_default_seed: bool = False,
        name_awaits_seed: bool = False,
    ) -> None:
        own = parsed.own
        stem, suffix = _split(own.pop("name", ""))
        stated_mode = own.pop("pipeline", None)
        mode = stated_mode or self.defaults.get("pipeline") or self._mode(own, suffix)
        count = own.pop("count", self.defaults.get("count", 1))
        for name in parsed.inherited - parameters_of(mode):
            own.pop(name, None)
        usual_shape = "image" if stated_mode == "image" else "video"  # for a `resolution` without an `aspect_ratio`
        arguments = self._arguments(mode, parsed, usual_shape)
        self._check(mode, arguments, suffix, count)

        # Identical rows ask for several samples, so their seeds count up. Rows that differ in a setting share a seed.
        by_content = map_inputs(with_size_in_pixels(usual_shape, own), lambda _, path: self.content_of(path))
        by_content = map_adapters(by_content, self.adapter_content_of)
        source_name = "" if source is None else source.path.name  # Files that share a prompt get different noise.
        identity = digest_of(json.dumps([mode, by_content], sort_keys=True) + source_name)
        earlier = self.repeats[identity]
        self.repeats[identity] += count
        seed = arguments.pop("seed", -1)
        has_default_seed = has_default_seed or seed == -1
        if seed == -1:
            seed = first_seed_of(arguments["prompt"] + source_name) + earlier
        elif "seed" not in own:
            seed += earlier

        for copy in range(count):
            if name_awaits_seed:
                name = names.safe_path(templates.with_seed(stem, seed + copy))
            elif stem:
                name = names.safe_path(stem)
                if count > 1:
                    name += f"-{copy + 1}"
            else:
                name = names.stem_for(source.stem if source else arguments["prompt"], identity)
                number = earlier + copy + 1
                if number > 1:
                    name += f"-{number}"
            self._require_free(name, place)
            settings = {"prompt": arguments["prompt"], "seed": seed + copy} | dict(sorted(arguments.items()))
            file_name = name + (suffix or suffixes_of(mode)[0])
            self.jobs[name.casefold()] = Job(file_name, mode, settings, place, parsed.labels, has_default_seed)

    def _require_free(self, name: str, place: str) -> None:
        if other := self.jobs.get(name.casefold()):
            advice = " A `name_template` gives each job of a grid its own." if other.place == place else ""
            if self.source_files:
                advice = " A `name_template` with {folder}, {stem} and a grid's columns gives each job its own."
            raise ValueError(f"The name {name!r} is taken by {other.place}.{advice}")
        *folders, _ = name.casefold().split("/")
        for folder in folders:
            if folder.endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES, ".json", ".jsonl", ".html")):
                raise ArgumentError(
                    "The folder {!r} in `name` could be taken for a file. Leave its suffix out.", folder
                )

    def _arguments(self, mode: str, parsed: ParsedRow, usual_shape: str) -> dict[str, Any]:
        defaults = {name: value for name, value in self.defaults.items() if name in parameters_of(mode)}
        if mode == "image" and not self._works_on_default_image(parsed.own):
            defaults.pop("image", None)
        self.unused -= defaults.keys()
        if mode == "action" and "resolution" in parsed.own:
            parsed.own.setdefault("resolution_tier", tier(parsed.own.pop("resolution")))
        arguments = layered(parsed.implied, defaults, parsed.own)
        if mode == "image":  # Drop `num_frames=1` and `enable_sound=False`, which only say that it is an image.
            arguments = {name: value for name, value in arguments.items() if _STILL.get(name) != value}

        # Without a `resolution` the size depends on the checkpoint, and the shape may be that of an input.
        if "resolution" in arguments and not _takes_shape_from_input(mode, arguments):
            return with_size_in_pixels(usual_shape if "resolution" in parsed.own else mode, arguments)
        return arguments

    def _works_on_default_image(self, own: dict[str, Any]) -> bool:
        """A default `image` is the first frame of a batch's videos. Its images take it only if they are told to."""
        redraws = not (self.defaults | own).keys().isdisjoint(("strength", "mask_image"))
        return redraws or self.defaults.get("pipeline") == "image"

    def _mode(self, own: dict[str, Any], suffix: str) -> str:
        """Infers the pipeline. An image suffix in the job's name outranks defaults that apply only to videos."""
        given = own if suffix in (".png", ".jpg", ".jpeg") else self.defaults | own
        telling = [name for name, value in given.items() if _STILL.get(name) != value]
        return mode_for(telling, suffix)

    def _check(self, mode: str, arguments: dict[str, Any], suffix: str, count: int) -> None:
        if "prompt" not in arguments:
            raise ArgumentError("There is no `prompt`, or it is empty.")
        if _WEB_UI_INFO.search(arguments["prompt"]) and json_object(arguments["prompt"]) is None:
            raise ArgumentError(
                "`prompt` holds a web UI's image info. Move its negative prompt and settings out of it."
            )
        if count < 1:
            raise ArgumentError("`count` should be at least 1 (got {}).", count)
        require_within("jobs", len(self.jobs) + count, Message("With this `count`, the batch"))
        if not -1 <= arguments.get("seed", 0) <= 2**63 - count:
            raise ArgumentError("`seed` should be from 0 to 2**63 - 1 (got {}).", arguments["seed"])
        if suffix and suffix not in suffixes_of(mode):
            raise ArgumentError("The `name` of this {} job cannot end in {}.", mode, suffix)
        # Jobs that differ only in their prompts and seed are validated once.
        shared = arguments | {"prompt": "", "negative_prompt": "", "seed": 0}
        key = repr((mode, shared))
        if key not in self.checked:
            if unfit := arguments.keys() - parameters_of(mode):
                raise ArgumentError("`{}` does not apply to {} generation.", min(unfit), mode)
            resolve(request_class(mode), shared)
            self.checked.add(key)


def _header_fault(rows: list[Row], templated: frozenset[str]) -> Message | None:
    """A table's header is at fault once, and not again for each of its rows."""
    first = next((row for row in rows if row.header_place), None)
    if first is None:
        return None
    try:
        columns_of(tuple(first.content), templated)
    except ValueError as error:
        return Message("{}: {}", first.header_place, error)
    return None


def _adapter_by_content(source: str) -> str:
    """A Hub id counts as it is, so that checking jobs downloads nothing."""
    return omni_pipelines.adapter_digest(source) if Path(source).is_absolute() else source


def _takes_shape_from_input(mode: str, arguments: Mapping[str, Any]) -> bool:
    is_edit = mode == "image" and "image" in arguments
    works_on_video = mode in ("transfer", "world") or "strength" in arguments or "extend_by" in arguments
    return (is_edit or works_on_video) and "aspect_ratio" not in arguments


def _read_defaults(defaults: Mapping[str, Any]) -> dict[str, Any]:
    for name in defaults:
        if column_of(name) not in COLUMNS:
            raise ArgumentError("`{}` is not a column, so it cannot have a default.{}", name, suggestion(name, COLUMNS))
        if column_of(name) in (*framework.COLUMNS, "defaults_file", "grid"):
            raise ArgumentError("`{}` depends on the job, so it cannot have a default. Use our own columns.", name)
    values, labels = read_cells(defaults)
    if labels:
        raise ArgumentError("The default `{}` should be WIDTHxHEIGHT, such as 1280x720.", min(labels))
    if "name" in values:
        raise ArgumentError("`name` cannot have a default, since names have to differ.")
    return values


def _split(name: str) -> tuple[str, str]:
    """Splits a name into its stem and the suffix that chooses the format. Other dots are part of the name."""
    stem, dot, ending = name.rpartition(".")
    suffix = f"{dot}{ending.lower()}"
    if suffix in (".mov", ".webm", ".mkv", ".avi", ".tif", ".tiff", ".bmp", ".avif"):
        formats = ", ".join(sorted({*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}))
        raise ArgumentError("`name` ends in {}. The formats are {}.", suffix, formats)
    if suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES:
        return stem, suffix
    return name, ""
