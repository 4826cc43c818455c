"""A batch's folder and its `manifest.jsonl`, which is what lets a rerun go on. docs/batch.md has the format."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from omni_pipelines.apps.batch import names
from omni_pipelines.apps.batch.columns import input_paths, map_inputs
from omni_pipelines.apps.batch.jobs import Job
from omni_pipelines.apps.batch.replica import Outcome
from omni_pipelines.apps.batch.sheet import SHEET, contact_sheet, is_ours
from omni_pipelines.spec.files import ACTIONS_SUFFIX, require_writable
from omni_pipelines.spec.limits import parse_json

MANIFEST_VERSION = 1
MANIFEST, KEPT = "manifest.jsonl", "kept"


class Manifest:
    """A file has a line with its size before it exists, and its last line counts. So any other is somebody else's."""

    def __init__(self, folder: Path, origin: Mapping[str, Any]) -> None:
        self.folder, self.path, self.origin = folder, folder / MANIFEST, origin
        self.staging = folder / ".partial"  # what a killed run left here is never taken for a result
        self.entries = _read(self.path)
        self.planned: dict[str, dict[str, Any]] = {}
        self.overwrite = False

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
        content_of, self.overwrite = cache(names.file_digest), overwrite
        for job in jobs:
            by_content = map_inputs(job.arguments, lambda _, path: content_of(path))
            key = names.digest(json.dumps([self.origin, job.pipeline, by_content], sort_keys=True))[:32]
            entry = self.entries.pop(job.name, {})  # and back in, to keep them in the order of the jobs
            is_whole = self._is_whole(entry)
            if not overwrite:
                self._protect(job, entry, is_whole)
            if overwrite or entry.get("key") != key or not is_whole:
                facts = {"file": job.name, "status": "pending", "seed": job.arguments["seed"], "key": key}
                new = {"omni_batch": MANIFEST_VERSION, **facts, "pipeline": job.pipeline, **self.origin}
                self.planned[job.name] = new | {"settings": job.arguments, "bytes": entry.get("bytes", {})}
            # A finished file keeps its entry until it is replaced, so a mistyped flag loses nothing.
            self.entries[job.name] = entry if is_whole else self.planned[job.name]
        if not (overwrite or is_ours(self.folder / SHEET)):
            raise FileExistsError(_in_the_way(self.folder / SHEET))
        if clash := self.planned.keys() & {Path(path).name for path in _inputs_in(self.folder, jobs)}:
            raise ValueError(f"{self.folder / min(clash)} is both an input and an output of these jobs.")
        return set(self.planned)

    def record(self, outcome: Outcome) -> None:
        """The line comes before the files. If they never arrive, their sizes tell."""
        planned = self.planned.pop(outcome.job.name)
        sizes = {name: len(data) for name, data in outcome.files.items()}
        done = {"status": "done", "settings": outcome.settings, "bytes": sizes}
        entry = planned | (done if outcome.error is None else {"status": "failed", "error": outcome.error})
        for name, data in outcome.files.items():
            with _explained(self.folder / name):
                (self.staging / name).write_bytes(data)
                self._keep_if_edited(self.folder / name, planned["bytes"].get(name))
        with _explained(self.path), self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self.entries[outcome.job.name] = entry
        for name in outcome.files:
            (self.staging / name).replace(self.folder / name)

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

    def _protect(self, job: Job, entry: Mapping[str, Any], is_whole: bool) -> None:
        path = self.folder / job.name
        if is_whole and (model := entry.get("model", self.origin["model"])) != self.origin["model"]:
            raise FileExistsError(f"{path} was made by {model}. Name that model, use another folder, or `overwrite`.")
        for file in (path, path.with_suffix(ACTIONS_SUFFIX)) if job.pipeline == "action" else (path,):
            if not entry and file.exists():
                raise FileExistsError(_in_the_way(file))

    def _keep_if_edited(self, path: Path, written: int | None) -> None:
        if not self.overwrite and path.exists() and path.stat().st_size not in (0, written):
            (kept := self.folder / KEPT).mkdir(exist_ok=True)
            path.replace(next(free for n in count(1) if not (free := kept / f"{path.stem}-{n}{path.suffix}").exists()))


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


def _read(path: Path) -> dict[str, dict[str, Any]]:
    entries = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else (), 1):
        try:
            entry = parse_json(line)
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
