"""Helpers for all output files: atomic writes, numbered names and digests."""

import errno
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from omni_pipelines.spec.files import PathLike

_HASHED_BYTES = 2**22


def numbered(path: PathLike, count: int) -> list[Path]:
    """`a.png` alone, or `a-1.png`, `a-2.png` and so on."""
    path = Path(path).expanduser()
    if count == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


def quick_digest(path: PathLike) -> str:
    """A hash of the file's size and its two ends, which takes as long for a film as for a picture."""
    with Path(path).expanduser().open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode() + file.read(_HASHED_BYTES))
        file.seek(max(file.tell(), size - _HASHED_BYTES))
        digest.update(file.read(_HASHED_BYTES))
    return digest.hexdigest()[:16]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path beside `path`. That file replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid4().hex}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        # The original message of these errors names the temporary file, or no file at all.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        raise
    finally:
        partial.unlink(missing_ok=True)
