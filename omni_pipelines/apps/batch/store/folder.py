"""A batch's folder, in which one whole run, or the shards of one, may write at a time."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from omni_pipelines.apps.batch.shards import Shard
from omni_pipelines.apps.batch.store.log import MANIFEST
from omni_pipelines.media.files import file_digest, require_writable

KEPT = "kept"
_HASH_LENGTH = 16
_RUN_LOCK = ".lock"
_STAGING = ".omni-partial-"


class Folder:
    def __init__(self, path: Path, shard: Shard | None, staging: Path) -> None:
        self.path = path
        self.shard = shard
        self._staging = staging  # Files are written here first, so a killed run leaves no partial result.
        self.shared_files = _lock_of_shared_files(path)

    @classmethod
    @contextmanager
    def locked(cls, path: Path, shard: Shard | None) -> Iterator["Folder"]:
        require_writable(path / MANIFEST)
        tag = f"{shard.tag}." if shard else ""
        with _lock_of_shared_files(path):
            own_lock = _take_run_lock(path, shard)
        with own_lock:
            for left_by_a_kill in path.glob(f"{_STAGING}{tag}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            with TemporaryDirectory(prefix=_STAGING + tag, dir=path) as staging:
                yield cls(path, shard, Path(staging))

    def stage(self, name: str, chunks: Iterable[bytes]) -> Path:
        """Writes what is to become the file `name`."""
        staged = self._staging / name.replace("/", "_")
        with explained(self.path / name), staged.open("wb") as file:
            file.writelines(chunks)
        return staged

    def place(self, staged: Path, name: str) -> None:
        with explained(self.path / name):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            staged.replace(self.path / name)

    def write(self, name: str, lines: Iterable[str]) -> None:
        self.place(self.stage(name, (line.encode(errors="replace") for line in lines)), name)

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_whole(self, entry: Mapping[str, Any]) -> bool:
        """Whether the job is done, and all its files have their recorded sizes."""
        with suppress(OSError, KeyError):
            sizes = entry["bytes"].items()
            if entry["status"] == "done":
                return all((self.path / name).stat().st_size == size for name, size in sizes)
        return False

    def has_written_size(self, name: str, entry: Mapping[str, Any]) -> bool:
        path = self.path / name
        return path.is_file() and path.stat().st_size == entry.get("bytes", {}).get(name)

    def is_as_written(self, name: str, entry: Mapping[str, Any]) -> bool:
        recorded = entry.get("hashes", {}).get(name)
        return self.has_written_size(name, entry) and file_digest(self.path / name)[:_HASH_LENGTH] == recorded

    def leads_outside(self, name: str) -> bool:
        """A class folder may be a link to somewhere else."""
        return "/" in name and not (self.path / name).parent.resolve().is_relative_to(self.path.resolve())

    def keep(self, name: str, as_name: str | None = None) -> None:
        """Moves a file to `kept/`, under an unused name."""
        (self.path / name).replace(self._unused_in_kept(as_name or name))

    def keep_lines(self, name: str, lines: Iterable[bytes]) -> None:
        self.stage(name, lines).replace(self._unused_in_kept(name))

    def _unused_in_kept(self, name: str) -> Path:
        wanted = self.path / KEPT / name
        wanted.parent.mkdir(parents=True, exist_ok=True)
        targets = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(1))
        return next(target for target in targets if not target.exists())

    def remove(self, name: str) -> None:
        """Removes a file, and the class folders that this leaves empty."""
        (self.path / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


def hash_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_HASH_LENGTH]


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "What is finished is kept: mend that, and run the same batch again."
        raise OSError(f"Cannot write {path}: {error.strerror}. {advice}") from error


def _lock_of_shared_files(path: Path) -> FileLock:
    """It is held for a moment, to start a run or to rewrite a file that all shards share."""
    return FileLock(path / ".omni-shared.lock")


def _take_run_lock(path: Path, shard: Shard | None) -> Any:
    """Only the other shards of the same split may be running."""
    own = path / (f"{_RUN_LOCK}.{shard.tag}" if shard else _RUN_LOCK)
    others = {path / _RUN_LOCK, *path.glob(f"{_RUN_LOCK}.shard-*")} - {own}
    rivals = [lock for lock in others if lock.exists() and not (shard and lock.name.endswith(f"-of-{shard.total}"))]
    for lock in (own, *rivals):
        if lock.exists() and lock.stat().st_size:  # Taking the lock would empty it.
            raise FileExistsError(f"{lock} exists, and no batch wrote it. Move it, or choose another folder.")
    try:
        for lock in rivals:
            with FileLock(lock, blocking=False):
                pass
        return FileLock(own).acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"Another run is writing to {path}. Wait for it, or use another folder.") from None
