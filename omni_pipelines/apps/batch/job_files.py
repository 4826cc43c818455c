"""Reads job files into rows of untyped values, each with its location for error messages."""

import csv
import io
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.apps.batch.columns import COLUMNS, PROMPT_STAND_INS, column_of, columns_of, is_note, near_miss
from omni_pipelines.apps.batch.prompt_lines import is_comment, read_line
from omni_pipelines.apps.batch.yaml_files import read_yaml
from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.limits import parse_json

_WHOLE_LINE = "\x1f"  # a delimiter that no file has, for a table of one column
_ROWS_ABOVE_HEADER = 30
_CODE_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)  # around a file that was pasted from a chat
_PROMPTS = ("prompt", "negative_prompt")
_NAN = ("NaN", "nan")  # an empty cell, as pandas and NumPy may write it


class Row(NamedTuple):
    place: str  # such as "jobs.csv, line 3"
    cells: Any  # a dict from header to value, just a prompt, or the `ValueError` that reading it gave
    file_type: str | None = None  # the suffix, if it comes from a file
    doubt: str | None = None  # about how it was read

    @property
    def is_from_document(self) -> bool:
        """Whether it comes from a kind of file that cosmos-framework reads."""
        return self.file_type in (".json", ".jsonl", ".yaml", ".yml")

    @property
    def is_from_table(self) -> bool:
        return self.file_type in (".csv", ".tsv")


def read_rows(path: Path, *, needs_prompt: bool = True) -> Iterator[Row]:
    """Without `needs_prompt`, a table's header may name no prompt, since a template makes that."""
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise ValueError(f"{path}: a job file's name should end in {', '.join(_READERS)}.")
    if read is _table:
        read = partial(_table, needs_prompt=needs_prompt)
    try:
        # Drop byte order marks and the DOS end-of-file character.
        text = read_text(path).replace("\ufeff", "").rstrip("\x1a")
        if fenced := _CODE_FENCE.fullmatch(text):
            text = fenced[1] + fenced[2]  # The lines keep their numbers.
        for row in read(text, path):
            yield row._replace(file_type=path.suffix.lower())
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None


def _lines(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or is_comment(line):
            continue
        place = f"{path}, line {number}"
        try:
            cells, doubt = read_line(line)
        except ValueError as error:
            yield Row(place, error)
        else:
            yield Row(place, cells, doubt=doubt)


def _json_lines(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield Row(f"{path}, line {number}", _json_value(line, path, number))


def _json(text: str, path: Path) -> Iterator[Row]:
    content = _json_value(text, path, 1)
    if not isinstance(content, list):
        return iter([Row(str(path), content)])
    return (Row(f"{path}, item {number}", item) for number, item in enumerate(content, 1))


def _json_value(text: str, path: Path, first_line: int) -> Any:
    try:
        return parse_json(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        hint = ""
        if error.msg == "Extra data":
            hint = " For one job on each line, name the file .jsonl."
        cause = f"not valid JSON at column {error.colno} ({error.msg}).{hint}"
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{path}, from line {first_line}: {error}") from None


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"`{repeated}` is given twice.")
    return values


def _yaml(text: str, path: Path) -> Iterator[Row]:
    return (Row(f"{path}, line {line}", value) for line, value in read_yaml(text, path))


def _table(text: str, path: Path, *, needs_prompt: bool = True) -> Iterator[Row]:
    delimiter, header_line = _find_header(text, path, needs_prompt)
    header, *lines = islice(io.StringIO(text), header_line, None)
    # A TSV has no quoting, but spreadsheets write one as they do a CSV. Quotes are text unless they can be that.
    is_tsv = delimiter == "\t" or path.suffix.lower() == ".tsv"
    reader = _reader(lines, delimiter, has_quoting=not is_tsv or _is_well_quoted(lines, delimiter))
    header_cells = next(csv.reader([header], delimiter=delimiter, skipinitialspace=True))
    headers = [cell.strip() for cell in header_cells]
    try:
        column_at = _columns_by_header(headers)
    except ValueError as error:
        raise ValueError(f"{path}, line {header_line + 1}: {error}") from None
    # If the header has no space after its delimiters, then a delimiter and a space after a prompt suggest that an
    # unquoted prompt spilled into the next column.
    prompt_columns = []
    if f"{delimiter} " not in header:
        prompt_columns = [index for index, name in enumerate(headers) if column_at.get(name) in _PROMPTS]
    while True:
        first = reader.line_num
        place = f"{path}, line {header_line + first + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = 'A cell that starts with " has to end with one, and a " inside it is written twice.'
            raise ValueError(f"{place}: {error}. {advice}") from None
        if cells is None:
            return

        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        if not headers[0] and filled.get(0, "").isdecimal():  # the index that pandas writes
            del filled[0]
        fault = _stray_cell(filled, headers) or _spilled_prompt(filled, prompt_columns, lines[first], delimiter)
        if fault:
            yield Row(place, ValueError(f"{fault}. A cell with {delimiter!r} in it needs quotes."))
        # Skip empty rows and repeats of the header.
        elif any(cell.strip() != headers[index] for index, cell in filled.items()):
            row: dict[str, str | None] = dict.fromkeys(column_at)  # Every header, since some are read by the others.
            row |= {headers[index]: cell for index, cell in filled.items() if cell.strip() not in _NAN}
            yield Row(place, row)


def _reader(lines: list[str], delimiter: str, *, has_quoting: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        deque(_reader(lines, delimiter, has_quoting=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _columns_by_header(headers: list[str]) -> dict[str, str | None]:
    named = tuple(filter(None, headers))
    columns = columns_of(named)
    for header, count in Counter(named).items():
        if count > 1 and not is_note(header):
            raise ValueError(f"`{header}` is given twice.")
    return dict(zip(named, columns, strict=True))


def _stray_cell(filled: dict[int, str], headers: list[str]) -> str | None:
    """Describes the first cell that has no header, if there is one."""
    for index, cell in filled.items():
        if index >= len(headers) or not headers[index]:
            return f"{cell[:60]!r} stands under no header"
    return None


def _spilled_prompt(filled: dict[int, str], prompt_columns: list[int], line: str, delimiter: str) -> str | None:
    """Describes the first cell that looks like the rest of an unquoted prompt, if there is one."""
    for index in prompt_columns:
        if index not in filled or index + 1 not in filled:
            continue
        prompt, following = filled[index], filled[index + 1]
        if f"{prompt}{delimiter} {following}" in line and any(map(str.isalpha, following)):
            return f"{following[:60]!r} may be part of the prompt"
    return None


def _find_header(text: str, path: Path, needs_prompt: bool) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header.

    Among the lines that name a prompt column, the header is the first with the most known columns.
    """
    candidates: list[tuple[int, int, str]] = []
    for number, line in enumerate(islice(io.StringIO(text), _ROWS_ABOVE_HEADER)):
        delimiter = max((_WHOLE_LINE, *",;\t|"), key=line.count)
        names = [column_of(cell) for cell in line.split(delimiter)]
        if any(map(_names_a_prompt, names)) or (not needs_prompt and not candidates and any(names)):
            known_columns = sum(name in COLUMNS for name in names)
            candidates.append((-known_columns, number, delimiter))
    if not candidates:
        first = text.strip().partition("\n")[0][:60]
        raise ValueError(f"{path} needs a header with a column `prompt` (its first line is {first!r}).")
    _, number, delimiter = min(candidates)
    return delimiter, number


def _names_a_prompt(name: str) -> bool:
    """A misspelt header counts, so that the error can name the right spelling."""
    return name in ("prompt", "prompt_file", "prompt_template", *PROMPT_STAND_INS) or (
        len(name) < 9 and near_miss(name) == "prompt"
    )


_READERS: dict[str, Callable[[str, Path], Iterator[Row]]] = {
    ".txt": _lines,
    ".csv": _table,
    ".tsv": _table,
    ".json": _json,
    ".jsonl": _json_lines,
    ".yaml": _yaml,
    ".yml": _yaml,
}
