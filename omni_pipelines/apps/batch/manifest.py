"""A batch's folder and its `manifest.jsonl`, which lets a rerun resume. docs/batch.md has the format."""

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
MANIFEST = "manifest.jsonl"
KEPT = "kept"
_ENTRY_START = b'{"omni_batch"'
_REQUIRED_FIELDS = {"file": str, "status": str, "settings": dict}


class Manifest:
    """Append-only log of a batch's outputs, in which the last entry for a file is the valid one.

    An entry, with the file's size, is written before its file. So a file without one is not ours, and is replaced
    only with `overwrite`.
    """

    def __init__(self, folder: Path, origin: Mapping[str, Any]) -> None:
        self.folder = folder
        self.path = folder / MANIFEST
        self.origin = origin
        self.staging = folder / ".partial"  # Files are written here first, so a killed run leaves no partial result.
        self.entries = _read(self.path)
        self.planned: dict[str, dict[str, Any]] = {}
        self.overwrite = False

    @classmethod
    @contextmanager
    def locked(cls, folder: Path, origin: Mapping[str, Any]) -> Iterator["Manifest"]:
        """Opens the manifest under a file lock. `origin` holds what every output depends on, such as the model."""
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
        self.overwrite = overwrite
        content_of = cache(names.file_digest)
        for job in jobs:
            by_content = map_inputs(job.arguments, lambda _, path: content_of(path))
            key = names.digest(json.dumps([self.origin, job.pipeline, by_content], sort_keys=True))[:32]
            entry = self.entries.pop(job.name, {})  # Reinserted below, so that entries follow the jobs' order.
            is_whole = self._is_whole(entry)
            if not overwrite:
                self._protect(job, entry, is_whole)
            if overwrite or entry.get("key") != key or not is_whole:
                self.planned[job.name] = {
                    "omni_batch": MANIFEST_VERSION,
                    "file": job.name,
                    "status": "pending",
                    "seed": job.arguments["seed"],
                    "key": key,
                    "pipeline": job.pipeline,
                    **self.origin,
                    "settings": job.arguments,
                    "bytes": entry.get("bytes", {}),
                }
            # A finished file keeps its entry until it is replaced, so a mistyped flag loses nothing.
            self.entries[job.name] = entry if is_whole else self.planned[job.name]
        if not (overwrite or is_ours(self.folder / SHEET)):
            raise FileExistsError(_in_the_way(self.folder / SHEET))
        input_names = {Path(path).name for path in _inputs_in(self.folder, jobs)}
        if clash := self.planned.keys() & input_names:
            raise ValueError(f"{self.folder / min(clash)} is both an input and an output of these jobs.")
        return set(self.planned)

    def record(self, outcome: Outcome) -> None:
        """Appends the entry, then moves the files into place. A rerun detects an interruption from their sizes."""
        planned = self.planned.pop(outcome.job.name)
        if outcome.error is None:
            sizes = {name: len(data) for name, data in outcome.files.items()}
            entry = planned | {"status": "done", "settings": outcome.settings, "bytes": sizes}
        else:
            entry = planned | {"status": "failed", "error": outcome.error}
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
        """Rewrites the manifest with one line for each file, and the contact sheet."""
        entries = list(self.entries.values())
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        self._write(MANIFEST, lines.encode())
        self._write(SHEET, contact_sheet(entries).encode(errors="replace"))

    def _write(self, name: str, data: bytes) -> None:
        with _explained(self.folder / name):
            (self.staging / name).write_bytes(data)
            (self.staging / name).replace(self.folder / name)

    def _is_whole(self, entry: Mapping[str, Any]) -> bool:
        """Whether the job is done, and all its files have their recorded sizes."""
        with suppress(OSError, KeyError):
            sizes = entry["bytes"].items()
            if entry["status"] == "done":
                return all((self.folder / name).stat().st_size == size for name, size in sizes)
        return False

    def _protect(self, job: Job, entry: Mapping[str, Any], is_whole: bool) -> None:
        """Refuses to replace another model's output, or a file that no batch wrote."""
        path = self.folder / job.name
        model = entry.get("model", self.origin["model"])
        if is_whole and model != self.origin["model"]:
            raise FileExistsError(f"{path} was made by {model}. Name that model, use another folder, or `overwrite`.")
        files = [path]
        if job.pipeline == "action":
            files.append(path.with_suffix(ACTIONS_SUFFIX))
        for file in files:
            if not entry and file.exists():
                raise FileExistsError(_in_the_way(file))

    def _keep_if_edited(self, path: Path, written: int | None) -> None:
        """Moves a file whose size has changed since we wrote it to `kept/`, under an unused name."""
        if self.overwrite or not path.exists():
            return
        if path.stat().st_size in (0, written):
            return
        kept = self.folder / KEPT
        kept.mkdir(exist_ok=True)
        for number in count(1):
            target = kept / f"{path.stem}-{number}{path.suffix}"
            if not target.exists():
                path.replace(target)
                return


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


def _has_required_fields(entry: Mapping[str, Any]) -> bool:
    has_sizes = isinstance(entry.get("bytes", {}), dict)
    return has_sizes and all(isinstance(entry.get(name), kind) for name, kind in _REQUIRED_FIELDS.items())


def _read(path: Path) -> dict[str, dict[str, Any]]:
    if not path.exists():
        return {}
    entries = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entry = parse_json(line)
        except ValueError:
            starts_like_entry = line.startswith(_ENTRY_START[: len(line)])
            is_blank = not line.strip(b"\0 ")
            if starts_like_entry or is_blank:
                continue  # A kill or a full disk truncated this line, so its job runs again.
            entry = None
        version = entry.get("omni_batch") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > MANIFEST_VERSION:
            raise ValueError(f"{path} is of version {version}. Upgrade omni-pipelines to go on with it.")
        if version != MANIFEST_VERSION or not _has_required_fields(entry):
            raise ValueError(f"{path}, line {number} is not from a batch. Move the file, or choose another folder.")
        entries[entry["file"]] = entry
    return entries
