"""Reads text, JSON and prompt files in the encodings that common editors write."""

import os
import warnings
from pathlib import Path
from typing import Any

import chardet

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import parse_json, require_within

_ASCII = bytes(range(128))
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# A short text fits many code pages. So the choice is among those in which Windows and Excel save files.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("cp932", "cp949", "gb18030", "big5hkscs")


def read_text(path: Path) -> str:
    """Unicode, or a code page with a warning that names it. Any line ends become newlines."""
    data = _read_bytes(path)
    # One kind of accent, as in "a piñata", says nothing about the language. It is most likely Western.
    has_clues = len(set(data.translate(None, _ASCII))) > 1
    encodings = _UNICODE + (_CODE_PAGES + _EAST_ASIAN if has_clues else ("cp1252",))
    detected = chardet.detect(data, include_encodings=encodings, max_bytes=len(data) or 1, compat_names=False)
    encoding = detected["encoding"] or "utf-8"  # chardet takes a text that starts with "GIF89a" for an image.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        raise ArgumentError("{} is not a text file, or its encoding is not known. Save it as UTF-8.", path) from None
    if "\0" in text:
        raise ArgumentError("{} is not a text file, or has a NUL character in it. Save it as UTF-8.", path)
    if encoding not in _UNICODE and not text.isascii():
        word = next(word for word in text.split(" ") if not word.isascii())
        warnings.warn(
            f"{path} is not Unicode, so it was read as {encoding}, which gives {word[:40]!r}. "
            "If that is wrong, save it as UTF-8.",
            stacklevel=1,  # always the same location, so Python shows it once for each file
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        require_within("file_bytes", os.fstat(file.fileno()).st_size, path)
        data = bytearray()
        while chunk := file.read(2**20):  # a pipe states no size
            data += chunk
            require_within("file_bytes", len(data), path)
    return bytes(data)


def read_json_file(path: Path) -> Any:
    text = read_text(path)
    try:
        return parse_json(text)
    except ValueError as error:
        raise ArgumentError("{} is not valid JSON: {}", path, error) from None


def read_prompt_file(path: Path) -> str | dict[str, Any]:
    content = read_json_file(path) if path.suffix.lower() == ".json" else read_text(path).strip()
    if not content or not isinstance(content, str | dict):
        raise ArgumentError("{} should hold one prompt: text, or a caption as a JSON object.", path)
    return content
