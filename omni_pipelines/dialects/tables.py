"""Reads CSV, TSV, JSON, JSON Lines and Parquet files into rows of untyped values. Each row knows its place."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from omni_pipelines.media.text_files import read_text
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.limits import parse_json, require_within

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
_WHOLE_LINE = "\x1f"  # a delimiter that no file has, for a table of one column
_ROWS_ABOVE_HEADER = 30
_CODE_FENCE = re.compile(r"(\s*)```\w*(\n.*\n)```\s*", re.DOTALL)  # around a file that was pasted from a chat
_NAN = ("NaN", "nan")  # an empty cell, as pandas and NumPy may write it
_PARQUET_BATCH_ROWS = 16  # Few, since a value that the file holds once may be unpacked for every row.
_SHOWN_FAULTS = 20
_reader: Callable[..., Any] = partial(csv.reader, skipinitialspace=True, strict=True)


class Row(NamedTuple):
    place: str  # such as "jobs.csv, line 3"
    content: Any  # a dict from header to value, any other JSON value, or the `ValueError` that reading it gave
    header_place: str | None = None  # if all of the file's rows share one header

    def read(self) -> Any:
        if isinstance(self.content, ValueError):
            raise self.content
        return self.content


class Layout(NamedTuple):
    """What the reader of a CSV or TSV has to know about its columns."""

    main_column: str  # which an error asks for
    score_header: Callable[[list[str]], int]  # how well a line's cells fit as the header, or 0 if they do not
    prose_columns: Callable[[list[str]], list[int]]  # which of these headers have sentences below them


@lru_cache(4096)
def spelling_of(header: str) -> str:
    """`Negative Prompt`, `negative-prompt` and `negativePrompt` are all spelt `negative_prompt`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header))
    return "_".join(re.findall(r"[^\W_]+", spaced.lower()))


def is_note(header: object) -> bool:
    return str(header).lstrip().startswith(("#", "_"))


def read_table(path: Path, layout: Layout) -> Iterator[Row]:
    """A fault of one row is raised when that row is read. One that spoils the whole file is raised here."""
    match path.suffix.lower():
        case ".csv" | ".tsv":
            return _delimited(read_table_text(path), path, layout)
        case ".json":
            return _json(read_table_text(path), path)
        case ".jsonl":
            return _json_lines(read_table_text(path), path)
        case ".parquet":
            return _parquet(path)
    raise ValueError(f"{path}: a table's name should end in {', '.join(TABLE_SUFFIXES)}.")


def read_table_text(path: Path) -> str:
    """Without byte order marks, the DOS end-of-file character and a code fence. The lines keep their numbers."""
    text = read_text(path).replace("\ufeff", "").rstrip("\x1a")
    fenced = _CODE_FENCE.fullmatch(text)
    return fenced[1] + fenced[2] if fenced else text


def fault_report(faults: Iterable[object]) -> Message | None:
    """The first faults, one on each line, if there are any. It reads no further."""
    lines = list(islice(faults, _SHOWN_FAULTS + 1))
    if len(lines) > _SHOWN_FAULTS:
        lines[-1] = "... and more."
    return Message.join("\n", lines) if lines else None


def _json_lines(text: str, path: Path) -> Iterator[Row]:
    for number, line in enumerate(io.StringIO(text), 1):
        if not line.strip():
            continue
        try:
            content = parse_json(line.rstrip("\n"), object_pairs_hook=_unique)
        except json.JSONDecodeError as error:
            content = ValueError(f"not valid JSON at column {error.colno} ({error.msg}).")
        except ValueError as error:
            content = error
        yield Row(f"{path}, line {number}", content)


def _json(text: str, path: Path) -> Iterator[Row]:
    try:
        content = parse_json(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        hint = " For one object on each line, name the file .jsonl." if error.msg == "Extra data" else ""
        cause = f"not valid JSON at column {error.colno} ({error.msg}).{hint}"
        raise ValueError(f"{path}, line {error.lineno}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(content, list):
        return iter([Row(str(path), content)])
    return (Row(f"{path}, item {number}", item) for number, item in enumerate(content, 1))


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ArgumentError("`{}` is given twice.", repeated)
    return values


def require_distinct(headers: Iterable[Any], place: str) -> None:
    for header, count in Counter(filter(None, headers)).items():
        if count > 1 and not is_note(header):
            raise ArgumentError("{}: `{}` is given twice.", place, header)


def _parquet(path: Path) -> Iterator[Row]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with path.open("rb") as file:
            for number, cells in enumerate(_parquet_records(parquet.ParquetFile(file), path), 1):
                yield Row(f"{path}, row {number}", cells, header_place=str(path))
    except (arrow.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _parquet_records(table: Any, path: Path) -> Iterator[dict[str, Any]]:
    """The limit on a file's bytes holds for what it unpacks to."""
    require_distinct(table.schema_arrow.names, str(path))
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    require_within("file_bytes", sum(group.total_byte_size for group in groups), f"{path}, unpacked,")
    unpacked_bytes = 0
    for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
        unpacked_bytes += batch.nbytes
        require_within("file_bytes", unpacked_bytes, f"{path}, unpacked,")
        yield from batch.to_pylist()


def _delimited(text: str, path: Path, layout: Layout) -> Iterator[Row]:
    delimiter, header_line = _find_header(text, path, layout)
    header, *lines = islice(io.StringIO(text), header_line, None)
    header_place = f"{path}, line {header_line + 1}"
    header_reader = _reader([header], delimiter=delimiter, strict=False)
    headers = [cell.strip() for cell in _next_cells(header_reader, header_place) or ()]
    require_distinct(headers, header_place)
    # A TSV has no quoting, but spreadsheets write one as they do a CSV. Quotes are text unless they can be that.
    is_tsv = delimiter == "\t" or path.suffix.lower() == ".tsv"
    quoting = csv.QUOTE_NONE if is_tsv and not _is_well_quoted(lines, delimiter) else csv.QUOTE_MINIMAL
    reader = _reader(lines, delimiter=delimiter, quoting=quoting)
    # If the header has no space after its delimiters, then a delimiter and a space after a sentence suggest that it
    # lacks quotes and spilled into the next column.
    prose_columns = [] if f"{delimiter} " in header else layout.prose_columns(headers)
    while True:
        first = reader.line_num
        place = f"{path}, line {header_line + first + 2}"
        cells = _next_cells(reader, place)
        if cells is None:
            return

        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        if not headers[0] and filled.get(0, "").isdecimal():  # the index that pandas writes
            del filled[0]
        fault = _stray_cell(filled, headers) or _spilled_prose(filled, prose_columns, lines[first], delimiter)
        if fault:
            yield Row(place, ValueError(f"{fault}. A cell with {delimiter!r} in it needs quotes."))
        # Skip empty rows and repeats of the header.
        elif any(cell.strip() != headers[index] for index, cell in filled.items()):
            row = dict.fromkeys(filter(None, headers))  # Every header, since some are read by the others.
            row |= {headers[index]: cell for index, cell in filled.items() if cell.strip() not in _NAN}
            yield Row(place, row, header_place=header_place)


def _find_header(text: str, path: Path, layout: Layout) -> tuple[str, int]:
    """The delimiter, and the number of lines above the header, which is the first line with the best score."""
    candidates: list[tuple[int, int, str]] = []
    for number, line in enumerate(islice(io.StringIO(text), _ROWS_ABOVE_HEADER)):
        delimiter = max((_WHOLE_LINE, *",;\t|"), key=line.count)
        if score := layout.score_header(line.split(delimiter)):
            candidates.append((-score, number, delimiter))
    if not candidates:
        first = text.strip().partition("\n")[0][:60]
        raise ArgumentError(
            "{} needs a header with a column `{}` (its first line is {!r}).", path, layout.main_column, first
        )
    _, number, delimiter = min(candidates)
    return delimiter, number


def _next_cells(reader: Any, place: str) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        advice = 'A cell that starts with " has to end with one, and a " inside it is written twice.'
        raise ValueError(f"{place}: {error}. {advice}") from None


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    try:
        deque(_reader(lines, delimiter=delimiter), maxlen=0)
    except csv.Error:
        return False
    return True


def _stray_cell(filled: dict[int, str], headers: list[str]) -> str | None:
    """Describes the first cell that has no header, if there is one."""
    for index, cell in filled.items():
        if index >= len(headers) or not headers[index]:
            return f"{cell[:60]!r} stands under no header"
    return None


def _spilled_prose(filled: dict[int, str], prose_columns: list[int], line: str, delimiter: str) -> str | None:
    """Describes the first cell that looks like the rest of an unquoted sentence, if there is one."""
    for index in prose_columns:
        if index not in filled or index + 1 not in filled:
            continue
        prose, following = filled[index], filled[index + 1]
        if f"{prose}{delimiter} {following}" in line and any(map(str.isalpha, following)):
            return f"{following[:60]!r} may be part of the text before it"
    return None
