"""Job files to rows of untyped values, each with the place where it stands."""

import csv
import difflib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from omni_pipelines.batch.columns import COLUMNS, column_of, columns_of
from omni_pipelines.media.text_files import read_text

_WHOLE_LINE = "\x1f"  # a delimiter that no file has, for a table of one column
_ROWS_ABOVE_HEADER = 30


class Row(NamedTuple):
    place: str  # such as "jobs.csv, line 3"
    cells: Any  # a dict from header to value, or just a prompt


def read_rows(path: Path) -> Iterator[Row]:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"{path}: a job file's name should end in {', '.join(_READERS)}.")
    try:
        yield from read(read_text(path).replace("\ufeff", "").rstrip("\x1a"), path)
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply.") from None


def _lines(text: str, path: Path) -> Iterator[Row]:
    return (Row(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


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
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        hint = " For one job on each line, name the file .jsonl." * (error.msg == "Extra data")
        cause = f"not valid JSON at column {error.colno} ({error.msg}).{hint}"
        raise ValueError(f"{path}, line {first_line + error.lineno - 1}: {cause}") from None
    except ValueError as error:
        raise ValueError(f"{path}, from line {first_line}: {error}") from None


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError(f"`{Counter(key for key, _ in pairs).most_common(1)[0][0]}` is given twice.")
    return values


def _yaml(text: str, path: Path) -> Iterator[Row]:
    loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)

    def value_of(node: Any) -> Any:
        """A plain value stays text until its column reads it: to YAML, `no` is false and `16:9` is 969."""
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value
        return loader.construct_object(node, deep=True)

    try:
        while loader.check_node():
            document = loader.get_node()
            for node in document.value if isinstance(document, yaml.SequenceNode) else [document]:
                place = f"{path}, line {node.start_mark.line + 1}"
                if isinstance(node, yaml.MappingNode):
                    own = [key.value for key, _ in node.value if not key.tag.endswith(":merge")]
                    if twice := [key for key in own if own.count(key) > 1]:
                        raise ValueError(f"{place}: `{twice[0]}` is given twice.")
                    loader.flatten_mapping(node)
                    yield Row(place, {str(key.value): value_of(value) for key, value in node.value})
                elif (value := value_of(node)) is not None:
                    yield Row(place, value)
    except yaml.YAMLError as error:
        line = f", line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        cause = getattr(error, "problem", error)
        raise ValueError(f"{path}{line}: not valid YAML ({cause}). Text with ': ' in it needs quotes.") from None


def _table(text: str, path: Path) -> Iterator[Row]:
    delimiter, header_line = _find_header(text, path)
    lines = islice(io.StringIO(text), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    headers = [cell.strip() for cell in next(csv.reader([next(lines)], delimiter=delimiter, skipinitialspace=True))]
    try:
        columns_of(tuple(filter(None, headers)))
    except ValueError as error:
        raise ValueError(f"{path}, line {header_line + 1}: {error}") from None
    while True:
        place = f"{path}, line {header_line + reader.line_num + 2}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            advice = 'A cell that starts with " has to end with one, and a " inside it is written twice.'
            raise ValueError(f"{place}: {error}. {advice}") from None
        filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
        if stray := [cell for index, cell in filled.items() if index >= len(headers) or not headers[index]]:
            advice = f"A cell with {delimiter!r} in it needs quotes."
            raise ValueError(f"{place}: {stray[0][:60]!r} stands under no header. {advice}")
        if any(cell.strip() != headers[index] for index, cell in filled.items()):  # not empty, nor the header again
            yield Row(place, {headers[index]: cell for index, cell in filled.items()})


def _find_header(text: str, path: Path) -> tuple[str, int]:
    """The delimiter and the number of lines above the header: the first line that names a column for prompts."""
    guess = None
    for number, line in enumerate(islice(io.StringIO(text), _ROWS_ABOVE_HEADER)):
        delimiter = max((_WHOLE_LINE, *",;\t|"), key=line.count)
        names = [column_of(cell) for cell in re.split(re.escape(delimiter), line)]
        if "prompt" in names or "prompt_file" in names or (len(names) > 1 and _misspells_prompt(names)):
            return delimiter, number
        if line.strip():
            guess = guess or line.strip()[:60]
    raise ValueError(f"{path} needs a header with a column `prompt` (its first line is {guess or ''!r}).")


def _misspells_prompt(names: list[str]) -> bool:
    return not set(names).isdisjoint(COLUMNS) and bool(difflib.get_close_matches("prompt", names))


_READERS = {".txt": _lines, ".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json_lines}
_READERS |= {".yaml": _yaml, ".yml": _yaml}
