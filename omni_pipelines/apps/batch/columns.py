"""The columns of a job, and how each is read."""

import difflib
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from omni_pipelines.apps.batch import cells, framework
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.arguments import shown
from omni_pipelines.spec.modes import SETTINGS
from omni_pipelines.spec.values import Prompt

INPUTS = tuple(name for name, setting in SETTINGS.items() if setting.form is Path)
_PROMPT_FILES = {"prompt_file": "prompt", "negative_prompt_file": "negative_prompt"}


def _path(value: Any) -> str:
    return cells.word(os.fspath(value) if isinstance(value, os.PathLike) else value)


# How a cell is read, for each form that a setting may have.
_READERS: dict[Any, Callable[[Any], Any]] = {
    bool: cells.truth,
    int: cells.whole,
    float: cells.real,
    str: cells.choice,
    Path: _path,
    Prompt: cells.prompt,
    bool | str: cells.upsampler,
    float | Literal["scheduler"]: cells.shift,
    tuple[float, float]: cells.reals,
    tuple[int, ...]: cells.wholes,
    dict[str, Path]: cells.pairs,
    dict[str, float]: cells.weights,
}


def _reader_of(form: Any) -> Callable[[Any], Any]:
    if get_origin(form) is Literal:  # The request checks that it is one of the choices.
        form = type(get_args(form)[0])
    return _READERS[form]


COLUMNS = {
    **{name: _reader_of(setting.form) for name, setting in SETTINGS.items() if setting.form},
    "name": cells.word,
    "pipeline": cells.choice,
    "count": cells.whole,
    **dict.fromkeys(_PROMPT_FILES, _path),
    **framework.COLUMNS,
}
_ALIASES = {
    **{setting.short_name: name for name, setting in SETTINGS.items() if setting.short_name},
    **framework.ALIASES,
    "num_images_per_prompt": "count",
    "num_videos_per_prompt": "count",
}


@lru_cache(4096)
def column_of(header: str) -> str:
    """`Negative Prompt`, `negative-prompt` and `negativePrompt` give the same column name, which may be unknown."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", header))
    name = "_".join(re.findall(r"[^\W_]+", spaced.lower()))
    return _ALIASES.get(name, name)


def is_note(header: object) -> bool:
    return str(header).lstrip().startswith(("#", "_"))


@lru_cache(256)
def columns_of(headers: tuple[Any, ...]) -> list[str | None]:
    """The column of each header. It is None for a column of notes, whose header starts with # or _."""
    names = [None if is_note(header) else column_of(str(header)) for header in headers]
    for header, name in zip(headers, names, strict=True):
        if name is not None and name not in COLUMNS:
            raise ValueError(f"{str(header)[:60]!r} is not a column. {_advice(name)}")
        if name is not None and names.count(name) > 1:
            raise ValueError(f"`{name}` is given twice.")
    return names


def _advice(name: str) -> str:
    close = difflib.get_close_matches(name, [*COLUMNS, *_ALIASES], 1, 0.7)
    return f"Did you mean `{close[0]}`?" if close else "To keep it as a note, start its name with #."


def read_values(given: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Typed values by column, without the empty ones."""
    given = list(given)
    names = columns_of(tuple(header for header, _ in given))
    values = {}
    for name, (_, value) in zip(names, given, strict=True):
        if name is None or value is None:
            continue
        is_blank = isinstance(value, str) and not value.strip()
        if is_blank and name != "negative_prompt":  # An empty negative prompt turns the default one off.
            continue
        try:
            values[name] = COLUMNS[name](value)
        except ValueError as error:
            raise ValueError(f"`{name}` {str(error).rstrip('.')} (got {shown(value)}).") from None
    if values.keys().isdisjoint(framework.COLUMNS):
        return values
    return framework.translate(values)


def with_files(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes the paths absolute, and reads the prompts that are in files."""
    values = dict(values)
    for source, name in _PROMPT_FILES.items():
        if source in values and name in values:
            raise ValueError(f"Give `{name}` or `{source}`, not both.")
        if source in values:
            prompt_path = find_file(source, values.pop(source), folder)
            values[name] = cells.prompt(read_prompt_file(Path(prompt_path)))
    return map_inputs(values, lambda name, path: find_file(name, path, folder))


def map_inputs(arguments: dict[str, Any], change: Callable[[str, str], str]) -> dict[str, Any]:
    """The arguments with `change(name, path)` in place of each input file's path."""
    changed: dict[str, Any] = {name: change(name, arguments[name]) for name in INPUTS if name in arguments}
    if "controls" in arguments:
        changed["controls"] = {kind: path and change("controls", path) for kind, path in arguments["controls"].items()}
    return arguments | changed


def input_paths(arguments: dict[str, Any]) -> list[str]:
    paths = [arguments.get(name) for name in INPUTS]
    paths.extend(arguments.get("controls", {}).values())
    return [path for path in paths if path]


def find_file(name: str, written: Any, folder: Path) -> str:
    written = _path(written)
    for spelling in (written, written.replace("\\", "/")):
        # Unlike their pathlib counterparts, these two functions never raise.
        path = folder / os.path.expanduser(spelling)  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            return str(path.resolve())
    raise ValueError(f"`{name}`: there is no file {str(folder / written)!r}.")
