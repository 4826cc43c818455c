"""Reads text, JSON and prompt files in the encodings that common editors write."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from omni_pipelines.spec.limits import parse_json, require_within

# A short file fits many code pages, and the library would often pick the wrong one. So only one is on offer.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WITHOUT_BOM = [
    "utf_16_le",
    "utf_16_be",
]  # Any even number of bytes fits these, so they are offered only for many NULs.


def read_text(path: Path) -> str:
    """Unicode, or else Windows-1252 with a warning. Any line ends become newlines."""
    data = _read_bytes(path)
    encodings = _WITHOUT_BOM + _ENCODINGS if data.count(0) > len(data) / 4 else _ENCODINGS
    matches = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    match = min(matches, key=lambda match: not match.encoding.startswith("utf"), default=None)
    if match is None:
        raise ValueError(
            f"{path} is not a text file, or its encoding is not Unicode or Windows-1252. Save it as UTF-8."
        )
    text = str(match)
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or has a NUL character in it. Save it as UTF-8.")
    if not match.encoding.startswith("utf"):
        word = next(word for word in text.split(" ") if not word.isascii())
        warnings.warn(
            f"{path} is not Unicode, so it was read as Windows-1252, which gives {word[:40]!r}. "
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
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_prompt_file(path: Path) -> str | dict[str, Any]:
    content = read_json_file(path) if path.suffix.lower() == ".json" else read_text(path).strip()
    if not content or not isinstance(content, str | dict):
        raise ValueError(f"{path} should hold one prompt: text, or a caption as a JSON object.")
    return content
