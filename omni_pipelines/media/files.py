"""What all readers and writers of files share: atomic writes, numbered names and digests."""

import errno
import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from huggingface_hub import constants

from omni_models.runtime.files import FileVersion, staged
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike

Destination = PathLike | IO[bytes]
_REMEMBERED_BYTES = 2**28  # A smaller file is hashed in a fraction of a second.


def numbered(path: PathLike, total: int) -> list[Path]:
    """`a.png` alone, or `a-1.png`, `a-2.png` and so on."""
    path = Path(path).expanduser()
    if total == 1:
        return [path]
    return [path.with_stem(f"{path.stem}-{number}") for number in range(1, total + 1)]


def unused_kept_path(folder: Path, name: PathLike) -> Path:
    """Where a batch or a training run moves a user's file that it would replace: `kept/a-1.png`, `kept/a-2.png`..."""
    wanted = folder / "kept" / name
    wanted.parent.mkdir(parents=True, exist_ok=True)
    paths = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def require_writable(path: Path) -> None:
    """Tries the folder now, so that a render is not lost at its end."""
    folder = path.expanduser().parent
    if path.expanduser().is_dir():
        raise IsADirectoryError(f"Cannot write {path}: it is a folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"Cannot write in {folder}: {error.strerror}.") from None


def saved(write: Callable[[Path], list[Path]], samples: int, destination: Destination, kind: str | None) -> list[Path]:
    """Has `write` write to a path or a file object. Returns the paths, of which a file object has none."""
    suffix = None if kind is None else f".{kind.lower().removeprefix('.')}"
    if isinstance(destination, str | os.PathLike):
        path = Path(destination)
        if suffix is not None and suffix.replace("jpeg", "jpg") != path.suffix.lower().replace("jpeg", "jpg"):
            raise ArgumentError("`format` is {!r}, but the name {!r} says otherwise.", kind, path.name)
        return write(path)

    if not hasattr(destination, "write") or isinstance(destination, io.TextIOBase):
        raise TypeError(f"`path` should be a path or a binary file object (got {type(destination).__name__}).")
    suffix = suffix or Path(str(getattr(destination, "name", ""))).suffix
    if not suffix:
        raise ArgumentError("A file object needs a `format`, such as 'png' or 'mp4'.")
    if samples != 1:
        raise ValueError(f"A file object takes one sample, and this output has {samples}. Save them to a path.")
    # An MP4 is finished by moving its index to the front, which a stream would not allow.
    with TemporaryDirectory() as folder:
        first, *_ = write(Path(folder, "output").with_suffix(suffix))
        with first.open("rb") as file:
            shutil.copyfileobj(file, destination)
    return []


def digest_of(content: bytes | str) -> str:
    """The SHA-256 of what is in memory."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()


def json_digest(value: object) -> str:
    """The short digest of plain data that stored keys are made of."""
    return digest_of(json.dumps(value, sort_keys=True))[:32]


def file_digest(path: PathLike) -> str:
    """The SHA-256 of a whole file, as `sha256sum` prints it.

    Each version of a large file is read once: its digest is kept in Hugging Face's cache folder for other libraries.
    """
    file = Path(path).expanduser()
    if file.stat().st_size < _REMEMBERED_BYTES:
        return _sha256(file)
    key = json_digest([str(file.resolve()), file_version(file)])
    note = Path(constants.HF_ASSETS_CACHE, "omni-pipelines", "digests", key)
    with suppress(OSError):
        return note.read_text()
    digest = _sha256(file)
    with suppress(OSError), replacing(note) as partial:  # With a read-only cache, the file is read again next time.
        partial.write_text(digest)
    return digest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_version(path: PathLike) -> FileVersion | None:
    """It changes whenever the file is written to or replaced. It is None if there is no such file."""
    try:
        return FileVersion.of(Path(path))
    except OSError:
        return None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path. That file replaces `path` only if the block succeeds."""
    try:
        with staged(path.parent) as aside:
            yield aside / path.name
    except OSError as error:
        # The original message of these errors names the temporary file, or no file at all.
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"Cannot write {path}: {error.strerror}.") from error
        raise
