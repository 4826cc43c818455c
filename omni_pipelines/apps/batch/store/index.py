"""`metadata.jsonl`, with which Hugging Face's `datasets` opens a batch's folder as an imagefolder or a videofolder."""

import codecs
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.store.log import Entries, Entry
from omni_pipelines.spec.limits import parse_json

METADATA = "metadata.jsonl"
OUTDATED_CORRECTIONS = "rows.jsonl"  # in `kept/`, under a name that `datasets` does not take for an index
_OWN_COLUMNS = {"file_name", "prompt", "seed"}


class _Correction(NamedTuple):
    values: dict[str, Any]  # by column
    line: bytes


class Index:
    """The file as it is now, and what the user has done to it. A value is the user's if no entry accounts for it."""

    def __init__(self, path: Path, entries: Entries) -> None:
        self._entries = entries
        self.corrections: dict[str, _Correction] = {}  # by file name
        self._added_lines: list[bytes] = []  # whatever is no row of a finished file
        self._present: set[str] = set()
        self._has_own_row = False
        if path.exists():
            with path.open("rb") as file:
                for line in filter(bytes.strip, file):
                    self._read(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n") + b"\n")

    @property
    def is_ours(self) -> bool:
        """Whether the file may be rewritten."""
        return self._has_own_row or not (self._present or self._added_lines)

    def take_outdated(self, done: Container[str]) -> list[bytes]:
        """Removes and returns the corrected rows whose files are gone, or were replaced by other ones."""
        names = [name for name in self.corrections if name not in done or self._was_replaced(name)]
        return [self.corrections.pop(name).line for name in names]

    def lines(self, done: Sequence[str]) -> Iterator[bytes]:
        """A row for each of these files, with the user's corrections, and then the user's own lines."""
        names = [name for name in done if not self._was_deleted(name)]
        is_scored = any("score" in self._entries.get(name) for name in names)
        kinds: dict[str, set[tuple[tuple[str, ...], str]]] = {}
        for name in names:
            for column, value in _labels_of(self._entries.get(name), is_scored).items():
                kinds.setdefault(column, set()).update(_kinds_in(value))
        # Arrow gives a column one type, so labels whose types differ are written as text.
        mixed = [column for column, found in kinds.items() if len({place for place, _ in found}) < len(found)]

        for name in names:
            row = dict.fromkeys(("file_name", "prompt", "seed", *(["score"] if is_scored else []), *kinds))
            row |= _row_of(self._entries.get(name), is_scored)
            row |= {column: _as_text(row[column]) for column in mixed}
            if name in self.corrections:  # The user's letters stay readable, as they were typed.
                text = json.dumps(row | self.corrections[name].values, ensure_ascii=False)
            else:
                text = json.dumps(row)
            yield text.encode(errors="backslashreplace") + b"\n"
        yield from self._added_lines

    def _read(self, line: bytes) -> None:
        try:
            row = parse_json(line)
        except ValueError:
            row = None
        name = row.get("file_name") if isinstance(row, dict) else None
        history = self._entries.finished(name) if isinstance(name, str) and name not in self._present else []
        if not history:
            self._added_lines.append(line)
            return
        assert isinstance(name, str)
        self._present.add(name)
        self._has_own_row |= row.keys() >= _OWN_COLUMNS
        # A label named `score` gives way to the judge's, as soon as any file has one.
        written = [_row_of(entry, "score" in entry or "score_label" in row) for entry in history]
        if values := _corrected_values(row, written):
            self.corrections[name] = _Correction(values, line)

    def _was_deleted(self, name: str) -> bool:
        is_missing = self._has_own_row and name in self._entries.listed and name not in self._present
        return is_missing and not self._was_replaced(name)

    def _was_replaced(self, name: str) -> bool:
        first, *later = (entry.get("hashes") for entry in self._entries.finished(name))
        return any(hashes != first for hashes in later)


def _corrected_values(row: dict[str, Any], written: list[dict[str, Any]]) -> dict[str, Any]:
    """The row's values that are in none of the rows that we may have written."""

    def is_as_written(column: str) -> bool:
        return any(row.get(column) in (ours.get(column), _as_text(ours.get(column))) for ours in written)

    columns = dict.fromkeys([*row, *written[-1]])
    return {column: row.get(column) for column in columns if not is_as_written(column)}


def _row_of(entry: Entry, is_scored: bool) -> dict[str, Any]:
    own = {"file_name": entry["file"], "prompt": entry["settings"].get("prompt"), "seed": entry.get("seed")}
    if is_scored:
        own["score"] = entry.get("score")
    return own | _labels_of(entry, is_scored)


def _labels_of(entry: Entry, is_scored: bool) -> dict[str, Any]:
    return {_column_name(name, is_scored): value for name, value in entry.get("labels", {}).items()}


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)


def _column_name(label: str, is_scored: bool) -> str:
    is_path = label.endswith(("file_name", "file_names"))  # as `datasets` takes it, which would load that path
    return f"{label}_label" if is_path or (is_scored and label == "score") else label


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
