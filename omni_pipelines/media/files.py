"""What all output files share: whole-or-nothing writes and numbered names."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".mp4", ".gif", ".webp")
ACTIONS_SUFFIX = ".actions.json"
PathLike = str | os.PathLike[str]


def numbered(path: PathLike, count: int) -> list[Path]:
    """`a.png` alone, or `a-1.png`, `a-2.png` and so on."""
    path = Path(path).expanduser()
    return [path] if count == 1 else [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


def require_suffix(path: Path, suffixes: tuple[str, ...]) -> str:
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"Cannot write {str(path)!r}: the name should end in {', '.join(suffixes)}.")
    return path.suffix.lower()


def require_writable(path: Path) -> None:
    """To find out before the render, not after it."""
    folder = path.expanduser().parent
    if path.expanduser().is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write in {folder}: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write beside `path`, which takes its place only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # its own message names the hidden file, or none
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        raise
    finally:
        partial.unlink(missing_ok=True)
