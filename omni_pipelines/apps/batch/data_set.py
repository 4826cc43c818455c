"""`metadata.jsonl`, with which Hugging Face's `datasets` opens a batch's folder as an imagefolder or a videofolder."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from omni_pipelines.apps.batch.log import Entries, Entry
from omni_pipelines.spec.limits import parse_json

METADATA = "metadata.jsonl"
_OWN_COLUMNS = ["file_name", "prompt", "seed"]


def is_ours(path: Path, entries: Entries) -> bool:
    """Whether the file may be rewritten: each row has our columns, and no others but the batch's labels."""
    if not path.exists():
        return True
    columns: set[str] = set()
    with path.open("rb") as file:
        for line in file:
            try:
                row = parse_json(line)
            except ValueError:
                return False
            if not isinstance(row, dict) or list(row)[: len(_OWN_COLUMNS)] != _OWN_COLUMNS:
                return False
            columns.update(row)
    columns -= set(_OWN_COLUMNS)
    for name in entries:
        if not columns:
            break
        columns -= set(map(_column_name, entries.get(name).get("labels", {})))
    return not columns


def metadata_lines(entries: Callable[[], Iterable[Entry]]) -> Iterator[str]:
    """A row for each finished file. Arrow gives a column one type, so labels whose types differ are written as text."""
    kinds: dict[str, set[tuple[tuple[str, ...], str]]] = {}
    for entry in filter(_is_done, entries()):
        for name, value in entry.get("labels", {}).items():
            kinds.setdefault(name, set()).update(_kinds_in(value))
    is_mixed = {name: len({place for place, _ in found}) < len(found) for name, found in kinds.items()}

    for entry in filter(_is_done, entries()):
        row = {"file_name": entry["file"], "prompt": entry["settings"].get("prompt"), "seed": entry.get("seed")}
        for name in kinds:
            value = entry.get("labels", {}).get(name)
            needs_text = is_mixed[name] and not isinstance(value, str | None)
            row[_column_name(name)] = json.dumps(value, ensure_ascii=False) if needs_text else value
        yield json.dumps(row) + "\n"


def _is_done(entry: Entry) -> bool:
    return entry["status"] == "done"


def _column_name(label: str) -> str:
    """`datasets` takes a column with such a name for a path to load."""
    return f"{label}_label" if label.endswith(("file_name", "file_names")) else label


def _kinds_in(value: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """The JSON type at each place in a value. Whole numbers and fractions go together, as they do in Arrow."""
    if isinstance(value, Mapping):
        yield place, "object"
        for key, item in value.items():
            yield from _kinds_in(item, (*place, key))
    elif isinstance(value, list):
        yield place, "list"
        for item in value:
            yield from _kinds_in(item, (*place, "[]"))
    elif value is not None:
        yield place, "float" if type(value) is int else type(value).__name__
