"""Reads the examples that an index lists: a metadata file as in `datasets`, or cosmos-framework's JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.dialects.tables import Layout, Row, is_note, read_table, spelling_of
from omni_pipelines.media.captions import CAPTION_COLUMNS, is_a_row
from omni_pipelines.spec.arguments import whole
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json, require_within

INDEX_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet", "video_dataset_file.jsonl")
_PATH_COLUMNS = ("file_name", "vision_path", "filename", "image_file_name", "video_file_name")


class Example(NamedTuple):
    path: Path
    caption: str
    window: range | None = None  # the frames to use, if not all


def index_rows(index: Path, settings: TrainingSettings) -> Iterator[Row]:
    def caption_positions(headers: list[str]) -> list[int]:
        return [number for number, header in enumerate(headers) if spelling_of(header) in _caption_columns(settings)]

    return read_table(index, Layout("file_name", _score_header, caption_positions))


def columns_in(cells: Any) -> dict[str, Any]:
    """A row's cells by the plain spelling of their headers, without the empty ones."""
    if not isinstance(cells, Mapping):
        raise ValueError("It should be an object.")
    given = {str(header): value for header, value in cells.items() if value is not None}
    headers = sorted(given, key=is_note, reverse=True)  # `text` beats a note `#text`.
    return {spelling_of(header): given[header] for header in headers}


def path_in(row: Mapping[str, Any], folder: Path) -> Path:
    name = next((row[column] for column in _PATH_COLUMNS if row.get(column)), None)
    if not isinstance(name, str) or "\0" in name:
        raise ArgumentError("It needs a `file_name`, or cosmos-framework's `vision_path`.")
    return folder / name.strip().replace("\\", "/")


def examples_in(row: Mapping[str, Any], folder: Path, settings: TrainingSettings) -> list[Example]:
    path, windows = path_in(row, folder), row.get("t2w_windows")
    if windows is None:
        return [Example(path, _caption_in(row, settings))]
    windows = parse_json(windows) if isinstance(windows, str) else windows  # as a CSV's cell holds them
    if not isinstance(windows, list) or not windows:
        raise ArgumentError("`t2w_windows` should be a list of at least one window.")
    return [Example(path, _caption_in(window, settings), _frames_of(window)) for window in map(columns_in, windows)]


def caption_of(content: str | dict[str, Any], settings: TrainingSettings) -> str:
    """From a caption file, which holds text, a JSON caption, or an object like a row of an index."""
    return _caption_in(columns_in(content), settings) if is_a_row(content) else _as_text(content)


def _score_header(headers: list[str]) -> int:
    names = set(map(spelling_of, headers))
    return 0 if names.isdisjoint(_PATH_COLUMNS) else len(names & {*_PATH_COLUMNS, *CAPTION_COLUMNS})


def _caption_columns(settings: TrainingSettings) -> list[str]:
    return [spelling_of(settings.caption_column)] if settings.caption_column else ["caption_json", *CAPTION_COLUMNS]


def _frames_of(window: Mapping[str, Any]) -> range:
    if "start_frame" not in window or "end_frame" not in window:
        raise ArgumentError("Each of `t2w_windows` needs a `start_frame` and an `end_frame`.")
    start, end, interval = map(whole, (window["start_frame"], window["end_frame"], window.get("temporal_interval", 1)))
    if not (0 <= start <= end < 2**31 and interval >= 1):
        raise ValueError(f"Its window from frame {start} to {end} in steps of {interval} is empty or too long.")
    return range(start, end + 1, interval)


def _caption_in(row: Mapping[str, Any], settings: TrainingSettings) -> str:
    if settings.instance_prompt is not None:
        return settings.instance_prompt
    columns = _caption_columns(settings)
    caption = next((row[column] for column in columns if row.get(column)), None)
    if not isinstance(caption, str | dict) or not str(caption).strip():
        raise ArgumentError("It has no caption in {}. `caption_column` names another column.", " or ".join(columns))
    return _as_text(caption)


def _as_text(caption: Any) -> str:
    text = caption.strip() if isinstance(caption, str) else json.dumps(caption, default=str)
    require_within("prompt_characters", len(text), "The caption")
    return text
