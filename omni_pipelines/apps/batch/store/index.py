"""`metadata.jsonl`, with which Hugging Face's `datasets` opens a batch's folder as an imagefolder or a videofolder."""

import io
import json
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.store.log import Entries, Entry
from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.limits import parse_json

OUTDATED_CORRECTIONS = "rows.jsonl"  # in `kept/`, under a name that `datasets` does not take for an index
_OWN_COLUMNS = {"file_name", "prompt", "seed"}
_ROUNDING = 1e-9  # pandas writes ten decimals.


class _Correction(NamedTuple):
    values: dict[str, Any]  # by column
    line: bytes


class _Addition(NamedTuple):
    name: str | None  # of the batch's file that it is a further row for
    line: bytes


class Index:
    """The file as it is now, and what the user has done to it. A value is the user's if no entry accounts for it."""

    def __init__(self, path: Path, entries: Entries) -> None:
        self._entries = entries
        self.corrections: dict[str, _Correction] = {}  # by file name
        self.broken_line: bytes | None = None  # the first that is no JSON object
        self._additions: list[_Addition] = []  # whatever is not the first row of a finished file
        self._present: set[str] = set()
        self._has_own_row = False
        if path.exists():
            for line in lines_of(path):
                self._read(line)

    @property
    def is_ours(self) -> bool:
        """Whether the file may be rewritten."""
        return self._has_own_row or not (self._present or self._additions)

    def take_outdated(self, done: Container[str]) -> list[bytes]:
        """Removes and returns the user's rows whose files are gone, or were replaced by other ones."""

        def is_outdated(name: str | None) -> bool:
            return name is not None and (name not in done or self._was_replaced(name))

        corrected = [self.corrections.pop(name).line for name in list(self.corrections) if is_outdated(name)]
        added = [addition.line for addition in self._additions if is_outdated(addition.name)]
        self._additions = [addition for addition in self._additions if not is_outdated(addition.name)]
        return corrected + added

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
            row |= {column: as_text(row[column]) for column in mixed}
            if name in self.corrections:  # The user's letters stay readable, as they were typed.
                text = json.dumps(row | self.corrections[name].values, ensure_ascii=False)
            else:
                text = json.dumps(row)
            yield text.encode(errors="backslashreplace") + b"\n"
        yield from (addition.line for addition in self._additions)

    def _read(self, line: bytes) -> None:
        try:
            row = parse_json(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            self.broken_line = self.broken_line or line
            row = {}
        name = row.get("file_name")
        if not (isinstance(name, str) and name in self._entries):
            self._additions.append(_Addition(None, line))
            return
        history = self._entries.finished(name)
        if not history or name in self._present:
            self._additions.append(_Addition(name, line))
            return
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


def lines_of(path: Path) -> Iterator[bytes]:
    """The lines that are not blank, in UTF-8. An index that we wrote may be too large to read at once."""
    with path.open(encoding="utf-8") if _is_utf_8(path) else io.StringIO(read_text(path)) as file:
        for line in file:
            if text := line.lstrip("\ufeff").rstrip("\x1a\n").strip():
                yield text.encode() + b"\n"


def _is_utf_8(path: Path) -> bool:
    """An editor may have saved it as UTF-16, or in a code page."""
    try:
        with path.open(encoding="utf-8") as file:
            return not any("\0" in line for line in file)
    except UnicodeDecodeError:
        return False


def _corrected_values(row: dict[str, Any], written: list[dict[str, Any]]) -> dict[str, Any]:
    """The row's values that are in none of the rows that we may have written."""

    def is_as_written(column: str) -> bool:
        return any(_is_same(row.get(column), ours.get(column)) for ours in written)

    columns = dict.fromkeys([*row, *written[-1]])
    return {column: row.get(column) for column in columns if not is_as_written(column)}


def _is_same(found: Any, written: Any) -> bool:
    """A program that rewrites the index may round a score, or turn the label "2" into a number."""
    if isinstance(found, float) and isinstance(written, float):
        return math.isclose(found, written, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
    return found == written or as_text(found) == as_text(written)


def _row_of(entry: Entry, is_scored: bool) -> dict[str, Any]:
    own = {"file_name": entry["file"], "prompt": entry["settings"].get("prompt"), "seed": entry.get("seed")}
    if is_scored:
        own["score"] = entry.get("score")
    return own | _labels_of(entry, is_scored)


def _labels_of(entry: Entry, is_scored: bool) -> dict[str, Any]:
    return {_column_name(name, is_scored): value for name, value in entry.get("labels", {}).items()}


def as_text(value: Any) -> str | None:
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
