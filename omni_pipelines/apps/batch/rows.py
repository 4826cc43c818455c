"""Reads one row into pipeline arguments: its own cells, over those of its `defaults_file`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch import framework, templates
from omni_pipelines.apps.batch.columns import Cells, read_cells, spelling_of
from omni_pipelines.apps.batch.input_files import InputFiles
from omni_pipelines.apps.batch.job_files import Row, read_rows
from omni_pipelines.spec.files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from omni_pipelines.spec.resolve import layered

_NO_MODEL_MODE = (
    "A job in cosmos-framework's words that has no `model_mode` is {reading}. "
    "Say which you mean with `model_mode` or `pipeline`."
)


class Written(NamedTuple):
    own: dict[str, Any]  # with absolute paths
    inherited: set[str]  # the keys of `own` that come from the `defaults_file`
    implied: dict[str, Any]  # weaker than the batch's defaults
    labels: dict[str, Any]
    doubts: list[str]
    name_awaits_seed: bool


def multiplied_out(row: Row) -> Iterator[Row]:
    """The row, or one for each point of its grid. Their cells are mappings."""
    if isinstance(row.cells, ValueError):
        raise row.cells
    given = {"prompt": row.cells} if isinstance(row.cells, str) else row.cells
    if not isinstance(given, Mapping):
        raise ValueError(f"A job should be a prompt or an object with a `prompt` (got {ascii(given)[:60]}).")
    return (row._replace(cells=cells) for cells in templates.grid_rows(given))


def read_row(
    row: Row, files: InputFiles, default_templates: Mapping[str, Any], *, has_default_pipeline: bool
) -> Written:
    given, name_awaits_seed = templates.filled(row.cells, default_templates)
    values, labels = read_cells(given)
    doubts = [row.doubt] if row.doubt else []

    inherited: set[str] = set()
    if "defaults_file" in values:
        defaults = _read_defaults(files.find("defaults_file", values.pop("defaults_file")))
        inherited = defaults.values.keys() - values.keys()
        values = layered(defaults.values, values)
        doubts += [f"The `defaults_file` has {name!r}, which is no setting and is dropped." for name in defaults.labels]

    if not has_default_pipeline and _lacks_model_mode(given, values, labels):
        is_theirs = row.is_from_document and _is_surely_theirs(given, values)
        is_plain = values.keys().isdisjoint(("num_frames", "fps", "enable_sound", "vision_path", *framework.CONTROLS))
        if is_theirs:
            values["model_mode"] = framework.deduced_mode(values)
        if is_plain and (is_theirs or not row.is_from_table):
            reading = "a clip, as it is there" if is_theirs else "a picture here, though a clip there"
            doubts.append(_NO_MODEL_MODE.format(reading=reading))

    job = framework.translate(values, inherited, files)
    doubts += [f"As in cosmos-framework, `{name}` has no effect on a job of this kind." for name in job.ignored]
    return Written(files.resolved(job.own), inherited, job.implied, labels, doubts, name_awaits_seed)


def _read_defaults(path: str) -> Cells:
    rows = list(read_rows(Path(path)))
    if len(rows) != 1 or not isinstance(rows[0].cells, Mapping):
        raise ValueError("`defaults_file` should hold one object.")
    values, labels = read_cells(rows[0].cells)
    values.pop("defaults_file", None)
    return Cells(values, labels)


def _is_surely_theirs(given: Mapping[Any, Any], values: dict[str, Any]) -> bool:
    """`resolution` and `aspect_ratio` are our settings too, and `num_steps` alone has always made a picture here."""
    has_alias = any(spelling_of(str(header)) in framework.ALIASES for header in given)
    has_tier = "resolution" in values or "aspect_ratio" in values
    has_their_ratio = "," in values.get("aspect_ratio", "")
    return has_their_ratio or (has_alias and has_tier) or not values.keys().isdisjoint(framework.COLUMNS)


def _lacks_model_mode(given: Mapping[Any, Any], values: dict[str, Any], labels: dict[str, Any]) -> bool:
    """Whether the row has a key that only cosmos-framework has, and nothing that only we have."""
    if "model_mode" in values or "pipeline" in values:
        return False
    if str(values.get("name", "")).lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
        return False
    keys = {spelling_of(str(header)) for header in given if header not in labels}
    is_marked = not (keys.isdisjoint(framework.ALIASES) and values.keys().isdisjoint(framework.MARKS))
    return is_marked and keys <= {*framework.MARKS, *framework.ALIASES, *framework.SHARED_KEYS}
