"""Multiplies a row by the files that `each` matches. It works on the cells as they were written."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from omni_pipelines.apps.batch.jobs import templates
from omni_pipelines.apps.batch.jobs.input_files import INPUTS
from omni_pipelines.apps.batch.jobs.job_files import read_rows
from omni_pipelines.dialects import cells, framework
from omni_pipelines.dialects.columns import LABEL_PREFIX, PROMPT_FILES, column_of, label_name, names_of
from omni_pipelines.dialects.tables import TABLE_SUFFIXES
from omni_pipelines.media.captions import (
    CAPTION_COLUMNS,
    CAPTION_SUFFIXES,
    MEDIA_SUFFIXES,
    METADATA,
    CaptionFiles,
    is_a_row,
    is_set_aside,
)
from omni_pipelines.media.file_kinds import is_still
from omni_pipelines.media.text_files import read_prompt_file
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import PathLike, is_path
from omni_pipelines.spec.limits import limit, require_shallow, require_within

SOURCE_LABEL = "source_file"
_FIELDS = ("stem", "folder", "caption")  # of templates
_PATH_FIELD = re.compile(r"\{(file|stem|folder)\}")
_PATH_COLUMNS = {*INPUTS, *PROMPT_FILES, "controls", "lora", "vision_path", "sound_path", *framework.CONTROLS}
_AUDIO_SUFFIXES = (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac")
_MEDIA = {*MEDIA_SUFFIXES, *_AUDIO_SUFFIXES}
_COMPANIONS = {*CAPTION_SUFFIXES, *TABLE_SUFFIXES, ".yaml", ".yml", ".md", ".html", ".db", ".ini"}


@dataclass
class SourceFile:
    path: Path
    name: str  # its path from where the pattern's wildcards start
    caption_file: Path | None
    read_index: Callable[[Path], Mapping[str, Any]]  # the captions in a `metadata.jsonl`, by file name

    def added_to(
        self, row: Mapping[Any, Any], default_templates: Mapping[str, Any], *, has_default_prompt: bool
    ) -> dict[Any, Any]:
        """The row with this file as an input, with the labels that its templates use, and with a prompt."""
        row_templates = {**default_templates, **templates.own_templates(row)}
        used = templates.templated_columns(row_templates)
        result = self._with_input(row, is_placed="caption" in used and self.path == self.caption_file)

        labels = {SOURCE_LABEL: self.name} | {field: getattr(self, field) for field in _FIELDS if field in used}
        for header in row:
            if (name := column_of(label_name(header) or str(header))) in labels:
                raise ArgumentError("`{}` is given twice: in the job and by `each`.", name)
        result |= {LABEL_PREFIX + name: value for name, value in labels.items()}

        prompt_cells = _headers_of(result, "prompt", "prompt_file")
        if not (has_default_prompt or "prompt_template" in row_templates or _any_given(result, prompt_cells)):
            result[next(iter(_headers_of(result, "prompt")), "prompt")] = self.caption
        return result

    @property
    def stem(self) -> str:
        return self.path.stem

    @property
    def folder(self) -> str:
        return self.path.parent.name

    @cached_property
    def caption(self) -> Any:
        if self.caption_file is None:
            return self._indexed_caption()
        content: Any = read_prompt_file(self.caption_file)
        if is_a_row(content):
            content = _caption_in(content)
        elif isinstance(content, dict) and "subjects" not in content:  # It may hold annotations or a camera's data.
            raise ArgumentError(
                "{} has no caption under the key subjects, {}. If all of it is the caption, give it as `prompt_file`, "
                "with {{stem}} in the path.",
                self.caption_file,
                ", ".join(CAPTION_COLUMNS),
            )
        if cells.is_empty(content):
            raise ArgumentError("The caption in {} is empty.", self.caption_file)
        return content

    def _indexed_caption(self) -> Any:
        """From the nearest `metadata.jsonl` above the file, such as that of the batch that rendered it."""
        folder = next((folder for folder in self.path.parents if (folder / METADATA).is_file()), None)
        caption = folder and self.read_index(folder / METADATA).get(self.path.relative_to(folder).as_posix())
        if cells.is_empty(caption):
            raise ArgumentError("It has no caption. Put {}.txt beside it, or give the job a prompt.", self.stem)
        return caption

    def _with_input(self, row: Mapping[Any, Any], *, is_placed: bool) -> dict[Any, Any]:
        """The file goes where a cell says `{file}`, or else into the column for its kind."""
        result = dict(row)
        for header in _headers_of(row, *_PATH_COLUMNS):
            require_shallow(row[header], Message("`{}`", header))
            result[header] = self._filled(_split(column_of(str(header)), row[header]))
            is_placed |= "{file}" in str(row[header])
        if is_placed:
            return result

        column = self._column_for_kind()
        headers = _headers_of(row, column)
        if _any_given(row, headers):
            raise ArgumentError(
                "`{}` is given twice: in the job and by `each`. Write {{file}} in the cell that takes the file.", column
            )
        return result | {next(iter(headers), column): str(self.path)}

    def _filled(self, cell: Any) -> Any:
        if isinstance(cell, Mapping):
            return {self._filled(key): self._filled(item) for key, item in cell.items()}
        if isinstance(cell, list | tuple):
            return [self._filled(item) for item in cell]
        if not is_path(cell):
            return cell
        values = {"file": str(self.path), "stem": self.stem, "folder": self.folder}
        return _PATH_FIELD.sub(lambda field: values[field[1]], os.fspath(cell))

    def _column_for_kind(self) -> str:
        suffix = self.path.suffix.lower()
        if suffix in _AUDIO_SUFFIXES:
            return "audio"
        if suffix in CAPTION_SUFFIXES:
            return "prompt_file"
        if suffix not in MEDIA_SUFFIXES:
            raise ArgumentError("It is no image, video, audio or prompt. Write {{file}} in the cell that takes it.")
        return "image" if is_still(self.path) else "video"


def source_files(each: PathLike) -> list[SourceFile]:
    """The files that a glob matches, or that a folder holds, in the order of their paths."""
    if not is_path(each) or not os.fspath(each):
        raise ArgumentError('`each` should be a folder or a glob, such as "clips/*.mp4".')
    root, pattern = _root_and_pattern(each)
    matches = glob.iglob(pattern, root_dir=root, recursive=True)  # noqa: PTH207  It passes over hidden files.
    files = (name for name in matches if not (root / name).is_dir())
    names = {Path(name).as_posix() for name in islice(files, limit("jobs") + 1)}
    require_within("jobs", len(names), Message("`each`"))
    names = {name for name in names if not _is_set_aside(root, name)}
    if any(_suffix(name) in _MEDIA for name in names):  # `clips/*` also matches their captions and Thumbs.db.
        names = {name for name in names if _suffix(name) not in _COMPANIONS}
    if not names:
        raise ArgumentError("`each`: no file matches {!r}.", os.fspath(each)[:200])

    paths = {name: root / name for name in sorted(names)}
    folders = {path.parent for path in paths.values()}
    captions = CaptionFiles([file for folder in folders for file in sorted(folder.iterdir())])
    read_index = cache(_captions_in_index)  # once for all files, and only if a job needs a caption
    return [
        SourceFile(path, name, path if _suffix(name) in CAPTION_SUFFIXES else captions.beside(path), read_index)
        for name, path in paths.items()
    ]


def paths_with_fields(defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that differ from file to file, as `--mask "masks/{stem}.png"` does."""
    paths = {name: defaults[name] for name in _headers_of(defaults, *_PATH_COLUMNS)}
    return {name: _from_here(column_of(name), cell) for name, cell in paths.items() if _PATH_FIELD.search(str(cell))}


def with_defaults(row: Mapping[Any, Any], defaults: Mapping[str, Any]) -> dict[Any, Any]:
    result = dict(row)
    for name, cell in defaults.items():
        headers = _headers_of(row, column_of(name))
        if not _any_given(row, headers):
            result[next(iter(headers), name)] = cell
    return result


def _from_here(column: str, cell: Any) -> Any:
    """A default's paths start from the working directory, and not from the folder of the job file that takes it."""

    def absolute(path: Any) -> Any:
        is_relative = is_path(path) and not os.fspath(path).startswith(("{file}", "~")) and "://" not in os.fspath(path)
        return str(Path(path).absolute()) if is_relative else path

    cell = _split(column, cell)
    if not isinstance(cell, Mapping):
        return absolute(cell)
    if column == "lora":
        return {absolute(source): weight for source, weight in cell.items()}
    return {kind: absolute(path) for kind, path in cell.items()}


def _root_and_pattern(each: PathLike) -> tuple[Path, str]:
    """The folder where the wildcards start, and the rest. A folder that exists is no wildcard, whatever its name."""
    path = Path(os.path.abspath(os.path.expanduser(each)))  # noqa: PTH100, PTH111  pathlib's would keep a `..`.
    if path.is_dir():
        return path, "*"
    if path.is_file():
        return path.parent, glob.escape(path.name)
    *_, root = takewhile(Path.is_dir, reversed(path.parents))
    return root, str(path.relative_to(root))


def _captions_in_index(index: Path) -> dict[str, Any]:
    """A file's first row counts, as it does for the batch that writes the index."""
    rows = [row.content for row in read_rows(index) if isinstance(row.content, dict)]
    return {str(row.get("file_name")): _caption_in(row) for row in reversed(rows)}


def _caption_in(row: Mapping[str, Any]) -> Any:
    return next(filter(None, map(row.get, CAPTION_COLUMNS)), None)


def _is_set_aside(root: Path, name: str) -> bool:
    """Whether a wildcard has led into the files that a batch rejected or replaced."""
    return any(is_set_aside(root / parent) for parent in Path(name).parents[:-1])


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()


def _split(column: str, cell: Any) -> Any:
    """A cell with several paths is parsed before it is filled, since a file's name may hold its separators."""
    parse = {"controls": cells.pairs, "lora": cells.adapters}.get(column)
    return parse(cell) if parse and isinstance(cell, str) and _PATH_FIELD.search(cell) else cell


def _headers_of(row: Mapping[Any, Any], *columns: str) -> list[Any]:
    return [header for header, name in zip(row, names_of(row), strict=True) if name in columns]


def _any_given(row: Mapping[Any, Any], headers: list[Any]) -> bool:
    return not all(cells.is_empty(row[header]) for header in headers)
