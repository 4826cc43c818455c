"""A folder of images and videos, each with a caption in a file beside it or in an index."""

import unicodedata
from pathlib import Path
from typing import Any

METADATA = "metadata.jsonl"  # a row for each file, under the name that Hugging Face's `datasets` looks for
CAPTION_COLUMNS = ("prompt", "text", "caption")
CAPTION_SUFFIXES = (".txt", ".caption", ".json")  # best first
MEDIA_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".bmp", ".tif", ".tiff", ".gif"),
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts"),
    *(".mpg", ".mpeg", ".wmv", ".flv", ".3gp", ".mxf"),
}


class CaptionFiles:
    """Finds `a.txt` or `a.png.txt` for `a.png`, in any case. A name with the very same stem comes first."""

    def __init__(self, files: list[Path]) -> None:
        captions = [path for path in files if path.suffix.lower() in CAPTION_SUFFIXES]
        self._by_name = {path.with_suffix(path.suffix.lower()): path for path in captions}
        self._by_folded_name = {_folded(path): path for path in captions}

    def beside(self, path: Path) -> Path | None:
        names = [path.with_name(stem + suffix) for suffix in CAPTION_SUFFIXES for stem in (path.stem, path.name)]
        found = [*map(self._by_name.get, names), *map(self._by_folded_name.get, map(_folded, names))]
        return next(filter(None, found), None)


def _folded(path: Path) -> Path:
    """macOS spells an accent as two characters, and other systems as one."""
    return path.with_name(unicodedata.normalize("NFC", path.name).casefold())


def is_a_row(content: Any) -> bool:
    """Whether a caption file holds its caption in one of the columns, as img2dataset's do, and is no JSON caption."""
    return isinstance(content, dict) and "subjects" not in content and not content.keys().isdisjoint(CAPTION_COLUMNS)


def is_set_aside(folder: Path) -> bool:
    """Whether a batch moves its rejected or replaced files to this folder."""
    return folder.name in ("rejected", "kept") and folder.with_name("manifest.jsonl").exists()
