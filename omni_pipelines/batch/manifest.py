"""A batch's folder and its `manifest.jsonl`, which is what lets a rerun go on. docs/batch.md has the format."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from omni_pipelines.batch import names
from omni_pipelines.batch.columns import input_paths, map_inputs
from omni_pipelines.batch.jobs import Job
from omni_pipelines.batch.replica import Outcome
from omni_pipelines.batch.sheet import SHEET, contact_sheet, is_ours
from omni_pipelines.media.files import ACTIONS_SUFFIX, require_writable

MANIFEST_VERSION = 1
MANIFEST = "manifest.jsonl"


class Manifest:
    """A job has a line before it has a file, and its last line counts. So any other file is somebody else's."""

    def __init__(self, folder: Path, origin: Mapping[str, Any]) -> None:
        self.folder, self.path, self.origin = folder, folder / MANIFEST, origin
        self.staging = folder / ".partial"  # what a killed run left here is never taken for a result
        self.entries = _read(self.path)

    @classmethod
    @contextmanager
    def locked(cls, folder: Path, origin: Mapping[str, Any]) -> Iterator["Manifest"]:
        """`origin` is what all jobs' files depend on, such as the model."""
        require_writable(folder / MANIFEST)
        try:
            held = FileLock(folder / ".lock").acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
        with held:
            manifest = cls(folder, origin)
            manifest.staging.mkdir(exist_ok=True)
            try:
                yield manifest
            finally:
                shutil.rmtree(manifest.staging, ignore_errors=True)

    def plan(self, jobs: Sequence[Job], *, overwrite: bool) -> set[str]:
        """The names of the jobs that are missing or changed. Entries of other jobs are kept."""
        content_of, pending = cache(_file_digest), set()
        for job in jobs:
            by_content = map_inputs(job.arguments, lambda _, path: content_of(path))
            key = names.digest(json.dumps([self.origin, job.pipeline, by_content], sort_keys=True))[:32]
            entry = self.entries.get(job.name)
            if entry is None and not overwrite:
                self._refuse_strangers(job)
            if overwrite or entry is None or entry.get("key") != key or not self._is_whole(entry):
                pending.add(job.name)
                facts = {"file": job.name, "status": "pending", "seed": job.arguments["seed"], "key": key}
                entry = {"omni_batch": MANIFEST_VERSION, **facts, "pipeline": job.pipeline, **self.origin}
                entry["settings"] = job.arguments
            self.entries.pop(job.name, None)  # to keep them in the order of the jobs
            self.entries[job.name] = entry
        if not (overwrite or is_ours(self.folder / SHEET)):
            raise FileExistsError(_in_the_way(self.folder / SHEET))
        if clash := pending & {Path(path).name for path in _inputs_in(self.folder, jobs)}:
            raise ValueError(f"{self.folder / min(clash)} is both an input and an output of these jobs.")
        return pending

    def record(self, outcome: Outcome) -> None:
        for name, data in outcome.files.items():
            self._write(name, data)
        entry = self.entries[outcome.job.name]
        if outcome.error is None:
            sizes = {name: len(data) for name, data in outcome.files.items()}
            entry |= {"status": "done", "settings": outcome.settings, "bytes": sizes}
        else:
            entry |= {"status": "failed", "error": outcome.error}
        with _explained(self.path), self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def save(self) -> None:
        """One line for each file, and the contact sheet."""
        self._write(MANIFEST, "".join(json.dumps(entry) + "\n" for entry in self.entries.values()).encode())
        self._write(SHEET, contact_sheet(list(self.entries.values())).encode(errors="replace"))

    def _write(self, name: str, data: bytes) -> None:
        with _explained(self.folder / name):
            (self.staging / name).write_bytes(data)
            (self.staging / name).replace(self.folder / name)

    def _is_whole(self, entry: Mapping[str, Any]) -> bool:
        with suppress(OSError, KeyError):
            sizes = entry["bytes"].items()
            return entry["status"] == "done" and all((self.folder / n).stat().st_size == size for n, size in sizes)
        return False

    def _refuse_strangers(self, job: Job) -> None:
        path = self.folder / job.name
        for file in (path, path.with_suffix(ACTIONS_SUFFIX)) if job.pipeline == "action" else (path,):
            if file.exists():
                raise FileExistsError(_in_the_way(file))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "What is finished is kept: mend that, and run the same batch again."
        raise OSError(f"Cannot write {path}: {error.strerror}. {advice}") from error


def _in_the_way(path: Path) -> str:
    return f"{path} exists, and no batch wrote it. Move it, choose another folder, or allow it with `overwrite`."


def _inputs_in(folder: Path, jobs: Sequence[Job]) -> set[str]:
    paths = {path for job in jobs for path in input_paths(job.arguments)}
    return {path for path in paths if Path(path).parent == folder.resolve()}


def _file_digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read(path: Path) -> dict[str, dict[str, Any]]:
    entries = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entry = json.loads(line)
        except ValueError:
            if line.startswith(b'{"omni_batch"'[: len(line)]) or not line.strip(b"\0 "):
                continue  # cut short by a kill or a full disk, so its job is done again
            entry = None
        version = entry.get("omni_batch") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > MANIFEST_VERSION:
            raise ValueError(f"{path} is of version {version}. Upgrade omni-pipelines to go on with it.")
        kinds = {"file": str, "status": str, "settings": dict}
        if version != MANIFEST_VERSION or not all(isinstance(entry.get(name), kind) for name, kind in kinds.items()):
            raise ValueError(f"{path}, line {number} is not from a batch. Move the file, or choose another folder.")
        entries[entry["file"]] = entry
    return entries
