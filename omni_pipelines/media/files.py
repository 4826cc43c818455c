"""What all output files share: whole-or-nothing writes and numbered names."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from omni_pipelines.spec.files import PathLike


def numbered(path: PathLike, count: int) -> list[Path]:
    """`a.png` alone, or `a-1.png`, `a-2.png` and so on."""
    path = Path(path).expanduser()
    return [path] if count == 1 else [path.with_stem(f"{path.stem}-{number}") for number in range(1, count + 1)]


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
