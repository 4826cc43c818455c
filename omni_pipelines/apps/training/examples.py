"""Finds a data set's pictures and clips with their captions. It opens only the files that hold text."""

import csv
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.training.run_folder import RECORD
from omni_pipelines.apps.training.settings import TrainingSettings
from omni_pipelines.media.text_files import read_prompt_file, read_text
from omni_pipelines.spec.arguments import whole
from omni_pipelines.spec.limits import parse_json, require_within

_INDEXES = ("metadata.jsonl", "metadata.csv", "video_dataset_file.jsonl")
_MEDIA = ".png .jpg .jpeg .jfif .webp .avif .heic .heif .bmp .tif .tiff .gif .mp4 .m4v .mov .mkv .webm .avi"
_OTHER_SPLITS = ("test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev")  # as in `datasets`
_CAPTION_COLUMNS = ("prompt", "text", "caption")


class Example(NamedTuple):
    path: Path
    caption: str
    window: range | None = None  # the frames to use, if not all


class Fault(NamedTuple):
    path: Path
    message: str


def find_examples(data: Path, settings: TrainingSettings, output: Path) -> Iterator[Example | Fault]:
    """In an order that depends only on the files' names. The folders of training runs are left out."""
    if not data.exists():
        raise FileNotFoundError(f"There is no folder or file {data}.")
    if data.is_file():
        yield from _from_index(data, settings)
        return
    if data.resolve().is_relative_to(output.resolve()):
        raise ValueError(f"The output folder {output} holds the data. Choose another.")
    if any((data / "train" / name).is_file() for name in _INDEXES):
        data = data / "train"
    held_out = {data / name for name in _OTHER_SPLITS} if (data / "train").is_dir() else set()
    for found in _from_folder(data, settings, output):
        if held_out.isdisjoint(found.path.parents):
            yield found


def _from_folder(data: Path, settings: TrainingSettings, output: Path) -> Iterator[Example | Fault]:
    """An index speaks for its folder and all below it. Elsewhere, captions lie beside the files."""
    runs = {output.resolve(), *(record.parent.resolve() for record in data.glob(f"*/**/{RECORD}"))}
    files = sorted(path for path in data.rglob("*") if _is_data(path, data, runs))
    indexes = [path for path in files if path.name in _INDEXES]
    if settings.caption_column and not indexes:
        raise ValueError(f"`caption_column` needs a metadata.jsonl or metadata.csv, and {data} has none.")
    indexed_folders = {index.parent for index in indexes}
    listed_paths = set()
    for index in indexes:
        for found in _from_index(index, settings):
            listed_paths.add(found.path.resolve())
            yield found
    for path in files:
        is_unlisted = indexed_folders.isdisjoint(path.parents) and path.resolve() not in listed_paths
        if is_unlisted and path.suffix.lower() in _MEDIA.split():
            yield _with_caption_beside(path, settings)


def _is_data(path: Path, data: Path, runs: set[Path]) -> bool:
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.relative_to(data).parts)
    return path.is_file() and not is_hidden and runs.isdisjoint(path.resolve().parents)


def _with_caption_beside(path: Path, settings: TrainingSettings) -> Example | Fault:
    if settings.instance_prompt is not None:
        return Example(path, settings.instance_prompt)
    names = [name for suffix in (".txt", ".json") for name in (path.stem + suffix, path.name + suffix)]
    found = next((path.with_name(name) for name in names if path.with_name(name).is_file()), None)
    if found is None:
        return Fault(path, f"{path} has no caption. Put {names[0]} beside it, or give `instance_prompt`.")
    try:
        content = read_prompt_file(found)
        is_a_row = isinstance(content, dict) and "subjects" not in content and content.keys() & set(_CAPTION_COLUMNS)
        return Example(path, _caption_in(content, settings) if is_a_row else _as_text(content))
    except (ValueError, OSError) as error:
        return Fault(path, str(error) if str(found) in str(error) else f"{found}: {error}")


def _from_index(index: Path, settings: TrainingSettings) -> Iterator[Example | Fault]:
    for number, row in _rows(index):
        try:
            parsed = parse_json(row) if isinstance(row, str) else row
            if not isinstance(parsed, Mapping):
                raise ValueError("It should be an object.")
            yield from _examples_in(parsed, index.parent, settings)
        except ValueError as error:
            yield Fault(index, f"{index}, line {number}: {error}")


def _rows(index: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number, with its text or its cells."""
    if index.suffix.lower() not in (".jsonl", ".csv"):
        raise ValueError(f"The data should be a folder, or a .jsonl or .csv file (got {index}).")
    text = read_text(index).replace("\ufeff", "")
    if index.suffix.lower() == ".jsonl":
        yield from ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    lines = list(io.StringIO(text))
    above = next((number for number, line in enumerate(lines) if "file_name" in line.lower()), None)  # such as a title
    if above is None:
        raise ValueError(f"{index} needs a header with a column file_name.")
    delimiter = max(",;\t", key=lines[above].count)
    reader = csv.DictReader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        yield from ((above + reader.line_num, row) for row in reader if any(row.values()))
    except csv.Error as error:
        raise ValueError(f"{index}, line {above + reader.line_num + 1}: {error}.") from None


def _examples_in(row: Mapping[Any, Any], folder: Path, settings: TrainingSettings) -> list[Example]:
    if any(row.get(None) or ()):
        raise ValueError("It has more cells than the header. A caption with a comma needs quotes.")
    row = {str(key).strip().lower(): value for key, value in row.items()}
    name = row.get("file_name") or row.get("vision_path")
    if not isinstance(name, str):
        raise ValueError("It needs a `file_name`, or cosmos-framework's `vision_path`.")
    path = folder / name.strip().replace("\\", "/")
    if "t2w_windows" not in row:
        return [Example(path, _caption_in(row, settings))]
    try:
        return [Example(path, _caption_in(window, settings), _frames_of(window)) for window in row["t2w_windows"]]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("Each of `t2w_windows` needs a `start_frame` and an `end_frame`.") from None


def _frames_of(window: Mapping[str, Any]) -> range:
    start, end, interval = map(whole, (window["start_frame"], window["end_frame"], window.get("temporal_interval", 1)))
    if not (0 <= start <= end < 2**31 and interval >= 1):
        raise ValueError(f"Its window from frame {start} to {end} in steps of {interval} is empty or too long.")
    return range(start, end + 1, interval)


def _caption_in(row: Any, settings: TrainingSettings) -> str:
    if settings.instance_prompt is not None:
        return settings.instance_prompt
    columns = [settings.caption_column.lower()] if settings.caption_column else ["caption_json", *_CAPTION_COLUMNS]
    caption = next((row[column] for column in columns if row.get(column)), None)
    if not isinstance(caption, str | dict) or not str(caption).strip():
        raise ValueError(f"It has no caption in {' or '.join(columns)}. `caption_column` names another column.")
    return _as_text(caption)


def _as_text(caption: Any) -> str:
    text = caption.strip() if isinstance(caption, str) else json.dumps(caption)
    require_within("prompt_characters", len(text), "The caption")
    return text
