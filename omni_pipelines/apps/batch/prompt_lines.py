"""Reads a line of a .txt prompt list, which may be a comment or carry the flags of Stable Diffusion web UI or kohya."""

import re
import shlex

_COMMENT = re.compile(r"\s*#(\s|#|$)")
_QUOTED_OR_FLAG = re.compile(
    r'(?<![^\s=])"(?:\\.|[^"\\])*"|(?<!\S)(?:--|[–—](?=(?:seed|steps)\b))([A-Za-z][\w-]*)(?:=|(?!\S))'
)
_WEB_UI_INFO = re.compile(r"Negative prompt:|Steps: \d+, ")
_COLUMN_OF_FLAG = {
    **{name: name for name in ("prompt", "negative_prompt", "seed", "steps", "width", "height", "guidance")},
    **{"cfg_scale": "guidance", "n_iter": "count", "batch_size": "count"},
    **{"n": "negative_prompt", "d": "seed", "s": "steps", "w": "width", "h": "height", "l": "guidance"},  # kohya's
}


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def read_line(line: str) -> tuple[str | dict[str, str], str | None]:
    """The line's prompt or cells, and a doubt about that reading if there is one."""
    if line.lstrip().startswith(("#", "//")):
        return line, "A line that starts with # or // is a prompt. A comment starts with # and a space."
    if _WEB_UI_INFO.match(line):
        return line, "A line of a web UI's picture info is taken for a prompt. Write its settings as flags instead."
    flags = [match for match in _QUOTED_OR_FLAG.finditer(line) if match[1]]
    if not flags:
        return line, None
    if [flag[1] for flag in flags] == ["s"]:
        return line, "The flag --s means steps to kohya and style to Midjourney, so it stays in the prompt."

    prompt = line[: flags[0].start()].strip()
    cells = {"prompt": prompt} if prompt else {}
    ends = [flag.start() for flag in flags[1:]] + [len(line)]
    for flag, end in zip(flags, ends, strict=True):
        column = _COLUMN_OF_FLAG.get(flag[1].replace("-", "_"))
        if column is None and prompt:
            return line, f"The flag --{flag[1]} is not known, so its line is a prompt, with all of its flags."
        if column is None:
            raise ValueError(f"The flag --{flag[1]} is not one of {', '.join(_COLUMN_OF_FLAG)}.")
        value = _unquoted(line[flag.end() : end].strip())
        if column == "count" and "count" in cells and value.isdecimal() and cells["count"].isdecimal():
            value = str(int(value) * int(cells["count"]))  # The web UI makes `n_iter` batches of `batch_size`.
        elif column in cells:
            raise ValueError(f"The flag --{flag[1]} gives `{column}` a second time.")
        cells[column] = value
    return cells, None


def _unquoted(value: str) -> str:
    is_quoted = re.fullmatch(r""""(?:\\.|[^"\\])*"|'[^']*'""", value)
    return shlex.split(value)[0] if is_quoted else value
