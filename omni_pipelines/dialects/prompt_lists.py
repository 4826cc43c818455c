"""Reads a .txt prompt list, with its comments, Stable Diffusion web UI's image info, and that UI's or kohya's flags."""

import io
import re
import shlex
from collections.abc import Iterator
from typing import Any

from omni_pipelines.spec.errors import ArgumentError

_COMMENT = re.compile(r"#(\s|#|$)")
_COMMENT_OR_PROMPT = re.compile(r"#(?!\d+\b)|//")  # "#1 mug" is a prompt.
_QUOTED_OR_FLAG = re.compile(
    r'(?<![^\s=])"(?:\\.|[^"\\])*"|(?<!\S)(?:--|[–—](?=(?:seed|steps)\b))([A-Za-z][\w-]*)(?:=|(?!\S))'
)
_COLUMN_OF_FLAG = {
    **{name: name for name in ("prompt", "negative_prompt", "seed", "steps", "width", "height", "guidance", "size")},
    **{"cfg_scale": "guidance", "n_iter": "count", "batch_size": "count"},
    **{"n": "negative_prompt", "d": "seed", "s": "steps", "w": "width", "h": "height", "l": "guidance"},  # kohya's
}
_AS_TEXT = 'To keep it as text, write --prompt "..." with the prompt in the quotes.'

# The web UI's image info has up to two lines below a prompt: the negative prompt, and the settings as pairs.
_NEGATIVE_LINE = re.compile(r"negative(?:[ _]prompt)?\s*:(.*)", re.IGNORECASE)
_SETTINGS_LINE = re.compile(r"(?:steps|seed|cfg scale|size): *-?\d[\d.x]*(?:,|$)|sampler:", re.IGNORECASE)
_PAIR = re.compile(r'\s*([^:,]+):\s*("(?:\\.|[^"\\])*"|[^,]*),?')
_COLUMN_OF_KEY = {"steps": "steps", "cfg scale": "guidance", "seed": "seed", "size": "size"}


def read_prompt_list(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each job's line number, with its cells or the `ValueError` that reading it gave."""
    last_bare_line = -1
    for number, lines in _jobs(text):
        try:
            if len(lines) > 1 and last_bare_line == number - 1:  # In the web UI, a prompt may have several lines.
                raise ValueError("The line above may be part of this prompt. Join them, or put an empty line between.")
            yield number, _read_job(lines)
        except ValueError as error:
            yield number, error
        if len(lines) == 1:
            last_bare_line = number


def _jobs(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each prompt's line, with the lines of image info that belong to it."""
    start, lines = 0, list[str]()
    for number, line in enumerate(map(str.strip, io.StringIO(text)), 1):
        if not line or _COMMENT.match(line):
            continue
        if lines and _is_info(line):
            lines.append(line)
            continue
        if lines:
            yield start, lines
        start, lines = number, [line]
    if lines:
        yield start, lines


def _is_info(line: str) -> bool:
    return bool(_NEGATIVE_LINE.match(line) or _SETTINGS_LINE.match(line))


def _read_job(lines: list[str]) -> dict[str, str]:
    first, *info = lines
    if _is_info(first):
        raise ValueError(f"This line of a web UI's image info has no prompt above it. {_AS_TEXT}")
    cells = _read_prompt_line(first)
    for line in info:
        for column, value in _read_info_line(line):
            if column in cells:
                raise ArgumentError("The lines below this prompt give `{}` a second time.", column)
            cells[column] = value
    return cells


def _read_info_line(line: str) -> list[tuple[str, str]]:
    if negative := _NEGATIVE_LINE.match(line):
        return [("negative_prompt", negative[1].strip())]
    pairs, position = [], 0
    while position < len(line):
        if not (pair := _PAIR.match(line, position)):
            raise ArgumentError(
                "In the settings below this prompt, {!r} is no `Key: value` pair.", line[position:][:60]
            )
        pairs.append((pair[1].strip(), pair[2].strip()))
        position = pair.end()
    if unknown := [key[:60] for key, _ in pairs if key.lower() not in _COLUMN_OF_KEY]:
        raise ValueError(f"A job cannot set {', '.join(unknown[:20])}. Keep only Steps, CFG scale, Seed and Size.")
    return [(_COLUMN_OF_KEY[key.lower()], value) for key, value in pairs]


def _read_prompt_line(line: str) -> dict[str, str]:
    if _COMMENT_OR_PROMPT.match(line):
        raise ValueError(f"This may be a comment or a prompt. A comment starts with # and a space. {_AS_TEXT}")
    flags = [match for match in _QUOTED_OR_FLAG.finditer(line) if match[1]]
    if not flags:
        return {"prompt": line}
    if [flag[1] for flag in flags] == ["s"]:
        raise ValueError(f"The flag --s means steps to kohya and style to Midjourney. Write --steps. {_AS_TEXT}")

    prompt = line[: flags[0].start()].strip()
    cells = {"prompt": prompt} if prompt else {}
    ends = [flag.start() for flag in flags[1:]] + [len(line)]
    for flag, end in zip(flags, ends, strict=True):
        column = _COLUMN_OF_FLAG.get(flag[1].replace("-", "_"))
        if column is None:
            raise ValueError(f"The flag --{flag[1][:60]} is not one of {', '.join(_COLUMN_OF_FLAG)}. {_AS_TEXT}")
        value = _unquoted(line[flag.end() : end].strip())
        if column == "count" and "count" in cells and value.isdecimal() and cells["count"].isdecimal():
            value = str(int(value) * int(cells["count"]))  # The web UI makes `n_iter` batches of `batch_size`.
        elif column in cells:
            raise ArgumentError("The flag --{} gives `{}` a second time.", flag[1], column)
        cells[column] = value
    return cells


def _unquoted(value: str) -> str:
    is_quoted = re.fullmatch(r""""(?:\\.|[^"\\])*"|'[^']*'""", value)
    return shlex.split(value)[0] if is_quoted else value
