"""Reads text, JSON and prompt files in the encodings that common editors write."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

from omni_pipelines.spec.limits import parse_json, require_within


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, or else Windows-1252; any line ends become newlines."""
    with path.open("rb") as file:
        require_within("file_bytes", os.fstat(file.fileno()).st_size, path)
        data = bytearray()
        while chunk := file.read(2**20):  # a pipe states no size
            data += chunk
            require_within("file_bytes", len(data), path)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif data.count(0) > len(data) / 4:  # a stray one is no sign of UTF-16
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding == "cp1252" and _is_garbled(data):
            raise ValueError(f"{path} mixes encodings, or is in another than UTF-8 and Windows-1252. Save it as UTF-8.")
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError(f"{path} is not a text file, or has a NUL character in it. Save it as UTF-8.")


def _is_garbled(data: bytearray) -> bool:
    """Western text has neither UTF-8's sequences nor long runs outside ASCII."""
    return not data.decode(errors="ignore").isascii() or re.search(rb"[\x80-\xff]{5}", data) is not None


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
