"""Reads one row into pipeline arguments: its own cells, over those of its `defaults_file`."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.jobs.input_files import InputFiles
from omni_pipelines.apps.batch.jobs.job_files import DOCUMENT_SUFFIXES, read_rows
from omni_pipelines.dialects import framework, framework_worlds
from omni_pipelines.dialects.columns import Cells, column_of, label_name, read_cells
from omni_pipelines.dialects.tables import Row, is_note, spelling_of
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from omni_pipelines.spec.resolve import layered

_FRAMEWORK_KEYS = {*framework.MARKS, *framework.ALIASES, *framework.SHARED_KEYS}
_SAYS_WHICH_MEDIUM = ("num_frames", "fps", "enable_sound", "vision_path", *framework.CONTROLS)
_NO_MODEL_MODE = (
    "This job is in cosmos-framework's words and has no `model_mode`, so it could mean an image or, as it does there, "
    "a video. Say which with `model_mode` or `pipeline`, or for all jobs with a default `pipeline`."
)


class ParsedRow(NamedTuple):
    own: dict[str, Any]  # with absolute paths
    inherited: set[str]  # the keys of `own` that come from the `defaults_file`
    implied: dict[str, Any]  # weaker than the batch's defaults
    labels: dict[str, Any]
    ignored: list[str]  # cosmos-framework's keys that have no effect on such a job, there or here


def cells_of(row: Row) -> Mapping[Any, Any]:
    content = row.read()
    if isinstance(content, str):
        return {"prompt": content}
    if not isinstance(content, Mapping):
        raise ArgumentError("A job should be a prompt or an object with a `prompt` (got {}).", ascii(content)[:60])
    return content


def read_row(
    cells: Mapping[Any, Any], file: Path | None, templated: frozenset[str], *, allow_urls: bool, default_pipeline: Any
) -> ParsedRow:
    """`cells` have their templates filled. `file` is their job file."""
    files = InputFiles(file.parent if file else Path(), allow_urls)
    values, labels = read_cells(cells, templated)

    inherited: set[str] = set()
    if "defaults_file" in values:
        defaults = _read_defaults(Path(files.find("defaults_file", values.pop("defaults_file"))))
        inherited = defaults.values.keys() - values.keys()
        values = layered(defaults.values, values)
        labels = defaults.labels | labels

    keys = _setting_keys(cells, labels)
    if default_pipeline is None and _lacks_model_mode(keys, values):
        values |= _deduced_mode(file, keys, values)
    is_world = values.get("pipeline", default_pipeline) == "world"
    job = (framework_worlds if is_world else framework).translate(values, inherited, files)
    for key in keys.difference(_FRAMEWORK_KEYS, framework_worlds.CHUNK_KEYS):
        if column_of(key) in job.ignored:
            raise ArgumentError("`{}` has no effect on this kind of cosmos-framework job. Remove it.", key)
    return ParsedRow(files.resolved(job.arguments), inherited, job.implied, labels, job.ignored)


def _read_defaults(path: Path) -> Cells:
    rows = read_rows(path)
    if len(rows) != 1 or not isinstance(rows[0].content, Mapping) or path.suffix.lower() == ".txt":
        raise ArgumentError("`defaults_file` should hold one object.")
    defaults = read_cells(rows[0].content)
    defaults.values.pop("defaults_file", None)
    return defaults


def _setting_keys(headers: Iterable[Any], labels: Mapping[str, Any]) -> set[str]:
    """The headers that are settings, as they are spelt."""
    names = [str(header) for header in headers if not is_note(header)]
    return {spelling_of(name) for name in names if (label_name(name) or name) not in labels}


def _lacks_model_mode(keys: set[str], values: dict[str, Any]) -> bool:
    """Whether the row has a key that marks cosmos-framework's jobs, and none that only we have."""
    if "model_mode" in values or "pipeline" in values:
        return False
    if str(values.get("name", "")).lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
        return False
    is_marked = not (keys.isdisjoint(framework.ALIASES) and values.keys().isdisjoint(framework.MARKS))
    return is_marked and keys <= _FRAMEWORK_KEYS


def _deduced_mode(file: Path | None, keys: set[str], values: dict[str, Any]) -> dict[str, str]:
    """The `model_mode` of a job that is surely cosmos-framework's. One that only may be is refused."""
    has_alias = not keys.isdisjoint(framework.ALIASES)
    has_tier = "resolution" in values or "aspect_ratio" in values  # These are our settings too.
    has_their_ratio = "," in values.get("aspect_ratio", "")
    is_surely_theirs = has_their_ratio or (has_alias and has_tier) or not values.keys().isdisjoint(framework.COLUMNS)
    is_document = file is not None and file.suffix.lower() in DOCUMENT_SUFFIXES
    if is_surely_theirs and is_document:  # Its `vision_path` says what a video starts from.
        return {"model_mode": "text2image" if values.get("num_frames") == 1 else "text2video"}
    may_be_theirs = (is_surely_theirs or has_alias) and (is_document or file is None)
    if may_be_theirs and values.keys().isdisjoint(_SAYS_WHICH_MEDIUM):
        raise ArgumentError(_NO_MODEL_MODE)
    return {}
