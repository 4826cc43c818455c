"""Reads job files into rows of untyped values, each with its location for error messages."""

from functools import partial
from itertools import islice
from pathlib import Path

from omni_pipelines.dialects.columns import COLUMNS, PROMPT_STAND_INS, column_of, names_of, near_miss
from omni_pipelines.dialects.prompt_lists import read_prompt_list
from omni_pipelines.dialects.tables import TABLE_SUFFIXES, Layout, Row, read_table, read_table_text
from omni_pipelines.dialects.yaml_files import read_yaml
from omni_pipelines.spec.limits import limit, require_within

_YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (".txt", *TABLE_SUFFIXES, *_YAML_SUFFIXES)
DOCUMENT_SUFFIXES = (".json", ".jsonl", *_YAML_SUFFIXES)  # the kinds of file that cosmos-framework reads


def read_rows(path: Path, *, needs_prompt: bool = True) -> list[Row]:
    """Without `needs_prompt`, a table's header may name no prompt, since a template makes that."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path}: a job file's name should end in {', '.join(_SUFFIXES)}.")
    if suffix in TABLE_SUFFIXES:
        rows = read_table(path, Layout("prompt", partial(_score_header, needs_prompt=needs_prompt), _prompt_columns))
    else:
        text = read_table_text(path)
        numbered = read_yaml(text, path) if suffix in _YAML_SUFFIXES else read_prompt_list(text)
        rows = (Row(f"{path}, line {line}", cells) for line, cells in numbered)
    first_rows = list(islice(rows, limit("jobs") + 1))
    require_within("jobs", len(first_rows), path)
    return first_rows


def _score_header(headers: list[str], *, needs_prompt: bool) -> int:
    """Among the lines that name a prompt column, the one with the most known columns wins."""
    names = [column_of(header) for header in headers]
    if any(map(_names_a_prompt, names)):
        return 2 + sum(name in COLUMNS for name in names)
    return int(not needs_prompt and any(names))


def _names_a_prompt(name: str) -> bool:
    """A misspelt header counts, so that the error can name the right spelling."""
    if name in ("prompt", "prompt_file", "prompt_template", *PROMPT_STAND_INS):
        return True
    return len(name) < 9 and near_miss(name) == "prompt"


def _prompt_columns(headers: list[str]) -> list[int]:
    prose = ("prompt", "negative_prompt", "prompt_template", "negative_prompt_template")
    return [index for index, name in enumerate(names_of(headers)) if name in prose]
