"""A batch's folder, in which one whole run, or the shards of one, may write at a time."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from omni_pipelines.apps.batch.shards import Shard
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, MANIFEST
from omni_pipelines.media.files import digest_of, file_digest, require_writable, staged, unused_kept_path

_HASH_LENGTH = 16
_RUN_LOCK = ".lock"
_STAGING = ".omni-partial-"


class Folder:
    def __init__(self, path: Path, shard: Shard | None) -> None:
        self.path = path
        self.shard = shard
        self.shared_files = FileLock(path / ".omni-shared.lock")  # held to start a run or to rewrite a shared file
        self._staging_prefix = f"{_STAGING}{shard.tag}." if shard else _STAGING

    @contextmanager
    def locked(self) -> Iterator[None]:
        require_writable(self.path / MANIFEST)
        with self.shared_files:
            run_lock = _take_run_lock(self.path, self.shard)
        with run_lock:
            for left_by_a_kill in self.path.glob(f"{self._staging_prefix}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            yield

    @contextmanager
    def writing(self, name: str, chunks: Iterable[bytes]) -> Iterator[None]:
        """Writes the file aside. It gets its name only if the block succeeds."""
        with explained(self.path / name), staged(self.path, self._staging_prefix) as aside:
            (aside / name).parent.mkdir(parents=True, exist_ok=True)
            with (aside / name).open("wb") as file:
                file.writelines(chunks)
            yield

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with self.writing(name, chunks):
            pass

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def is_whole(self, entry: Mapping[str, Any]) -> bool:
        """Whether the job has a sample, and all its files have their recorded sizes."""
        with suppress(OSError, KeyError):
            sizes = entry["bytes"].items()
            if entry["status"] in HAS_SAMPLE:
                return all((self.path / name).stat().st_size == size for name, size in sizes)
        return False

    def has_written_size(self, name: str, entry: Mapping[str, Any]) -> bool:
        path = self.path / name
        return path.is_file() and path.stat().st_size == entry.get("bytes", {}).get(name)

    def is_as_written(self, name: str, entry: Mapping[str, Any]) -> bool:
        recorded = entry.get("hashes", {}).get(name)
        return self.has_written_size(name, entry) and file_digest(self.path / name)[:_HASH_LENGTH] == recorded

    def may_be_as_written(self, name: str, entry: Mapping[str, Any]) -> bool:
        """The first release recorded no hashes, so its files are known only by their sizes."""
        return self.is_as_written(name, entry) if entry.get("hashes") else self.has_written_size(name, entry)

    def leads_outside(self, name: str) -> bool:
        """A class folder may be a link to somewhere else."""
        return "/" in name and not (self.path / name).parent.resolve().is_relative_to(self.path.resolve())

    def require_inside(self, name: str) -> None:
        if self.leads_outside(name):
            raise ValueError(f"The name {name!r} leads out of {self.path}, through a link.")

    def make_room_for(self, name: str) -> None:
        self.require_inside(name)
        with explained(self.path / name):
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if self.has(name):
                self.keep(name)

    def move(self, name: str, destination: str) -> None:
        self.require_inside(name)
        self.make_room_for(destination)
        with explained(self.path / destination):
            (self.path / name).replace(self.path / destination)

    def keep(self, name: str, as_name: str | None = None) -> None:
        (self.path / name).replace(unused_kept_path(self.path, as_name or name))

    def keep_lines(self, name: str, lines: Iterable[bytes]) -> None:
        self.write(unused_kept_path(self.path, name).relative_to(self.path).as_posix(), lines)

    def remove(self, name: str) -> None:
        """Removes a file, and the class folders that this leaves empty."""
        (self.path / name).unlink()
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()


def hash_of(data: bytes) -> str:
    return digest_of(data)[:_HASH_LENGTH]


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:  # An inner block has explained it.
            raise
        advice = "What is finished is kept: mend that, and run the same batch again."
        raise OSError(f"Cannot write {path}: {error.strerror}. {advice}") from error


def _take_run_lock(path: Path, shard: Shard | None) -> AcquireReturnProxy:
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
