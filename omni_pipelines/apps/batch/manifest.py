"""A batch's folder and its `manifest.jsonl`, which lets a rerun resume. docs/batch.md has the format."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from omni_pipelines.apps.batch.jobs import Job
from omni_pipelines.apps.batch.keys import JobKeys, Origin
from omni_pipelines.apps.batch.replica import Outcome
from omni_pipelines.apps.batch.sheet import SHEET, contact_sheet, is_ours
from omni_pipelines.spec.files import ACTIONS_SUFFIX, input_paths, require_writable
from omni_pipelines.spec.limits import parse_json

MANIFEST_VERSION = 1
MANIFEST = "manifest.jsonl"
KEPT = "kept"
_STAGING = ".omni-partial-"
_ENTRY_START = b'{"omni_batch"'
_REQUIRED_FIELDS = {"file": str, "status": str, "settings": dict}


class Manifest:
    """Append-only log of a batch's outputs, in which the last entry for a file is the valid one.

    An entry, with the file's size, is written before its file. So a file without one is not ours, and is replaced
    only with `overwrite`.
    """

    def __init__(self, folder: Path, origin: Origin, staging: Path) -> None:
        self.folder = folder
        self.path = folder / MANIFEST
        self.origin = origin
        self.staging = staging  # Files are written here first, so a killed run leaves no partial result.
        self.entries = _read(self.path)
        self.planned: dict[str, dict[str, Any]] = {}
        self.overwrite = False
        self.keys = JobKeys(origin)

    @classmethod
    @contextmanager
    def locked(cls, folder: Path, origin: Origin) -> Iterator["Manifest"]:
        require_writable(folder / MANIFEST)
        lock = folder / ".lock"
        if lock.exists() and lock.stat().st_size:  # Taking the lock would empty it.
            raise FileExistsError(f"{lock} exists, and no batch wrote it. Move it, or choose another folder.")
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout:
            raise BlockingIOError(f"Another run is writing to {folder}. Wait for it, or use another folder.") from None
        with held:
            for left_by_a_kill in folder.glob(f"{_STAGING}*"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            with TemporaryDirectory(prefix=_STAGING, dir=folder) as staging:
                yield cls(folder, origin, Path(staging))

    def plan(self, jobs: Sequence[Job], *, overwrite: bool) -> set[str]:
        """The names of the jobs that are missing or changed. The entries of other jobs stay while their files do."""
        self.overwrite = overwrite
        earlier = self.entries
        names = {job.name for job in jobs}
        self.entries = {name: x for name, x in earlier.items() if name not in names and (self.folder / name).exists()}
        for job in jobs:
            entry = earlier.get(job.name, {})
            is_whole = self._is_whole(entry)
            if not overwrite:
                self._protect(job, entry, is_whole)
            if overwrite or not is_whole or not self.keys.is_current(entry, job):
                self.planned[job.name] = self._pending_entry(job, entry)
            # A finished file keeps its entry until it is replaced, so a mistyped flag loses nothing.
            self.entries[job.name] = entry if is_whole else self.planned[job.name]
        if not (overwrite or is_ours(self.folder / SHEET)):
            raise FileExistsError(_in_the_way(self.folder / SHEET))
        input_names = {Path(path).name for path in _inputs_in(self.folder, jobs)}
        if clash := self.planned.keys() & input_names:
            raise ValueError(f"{self.folder / min(clash)} is both an input and an output of these jobs.")
        self._warn_of_repeated_seeds(jobs)
        return set(self.planned)

    def record(self, outcome: Outcome) -> Outcome:
        """Appends the entry, then moves the files into place. A rerun detects an interruption from their sizes."""
        if changed := self.keys.changed_input(outcome.job):
            outcome = Outcome(outcome.job, error=f"{changed} changed while the batch ran. Run the batch again.")
        planned = self.planned.pop(outcome.job.name)
        if outcome.error is None:
            sizes = {name: len(data) for name, data in outcome.files.items()}
            hashes = {name: _hash(data) for name, data in outcome.files.items()}
            entry = planned | {"status": "done", "settings": outcome.settings, "bytes": sizes, "hashes": hashes}
        else:
            entry = planned | {"status": "failed", "error": outcome.error}
        for name, data in outcome.files.items():
            with _explained(self.folder / name):
                (self.staging / name).write_bytes(data)
                self._keep_if_edited(name, planned)
        with _explained(self.path), self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self.entries[outcome.job.name] = entry
        for name in outcome.files:
            (self.staging / name).replace(self.folder / name)
        return outcome

    def save(self) -> None:
        """Rewrites the manifest with one line for each file, and the contact sheet."""
        entries = list(self.entries.values())
        lines = "".join(json.dumps(entry) + "\n" for entry in entries)
        self._write(MANIFEST, lines.encode())
        self._write(SHEET, contact_sheet(entries).encode(errors="replace"))

    def _pending_entry(self, job: Job, earlier: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "omni_batch": MANIFEST_VERSION,
            "file": job.name,
            "status": "pending",
            "seed": job.arguments["seed"],
            "key": self.keys.of(job),
            "pipeline": job.pipeline,
            **self.origin.keyed,
            "weights": self.origin.weights,
            "settings": job.arguments,
            "bytes": earlier.get("bytes", {}),
            "hashes": earlier.get("hashes", {}),
        }

    def _warn_of_repeated_seeds(self, jobs: Sequence[Job]) -> None:
        """Equal rows count their seeds up only within one run, so two job files can ask for the same picture."""
        kept = {str(entry.get("key")): name for name, entry in self.entries.items() if name not in self.planned}
        repeats = [
            job.name for job in jobs if job.has_default_seed and self.planned.get(job.name, {}).get("key") in kept
        ]
        if repeats:
            twin = kept[self.planned[repeats[0]]["key"]]
            warnings.warn(
                f"{repeats[0]} has the prompt, settings and default seed of {twin}, so it will look the same "
                f"({len(repeats)} such in all). Give the jobs a `seed`, or put them in one job file.",
                stacklevel=1,
            )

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
        model = entry.get("model", self.origin.keyed["model"])
        if is_whole and model != self.origin.keyed["model"]:
            raise FileExistsError(f"{path} was made by {model}. Name that model, use another folder, or `overwrite`.")
        files = [path]
        if job.pipeline == "action":
            files.append(path.with_suffix(ACTIONS_SUFFIX))
        for file in files:
            if not entry and file.exists():
                raise FileExistsError(_in_the_way(file))

    def _keep_if_edited(self, name: str, entry: Mapping[str, Any]) -> None:
        """Moves a file that has changed since we wrote it to `kept/`, under an unused name."""
        path = self.folder / name
        if self.overwrite or not path.exists() or not path.stat().st_size:
            return
        is_as_written = path.stat().st_size == entry["bytes"].get(name)
        if is_as_written and name in entry["hashes"]:
            is_as_written = _hash(path.read_bytes()) == entry["hashes"][name]
        if is_as_written:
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


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _in_the_way(path: Path) -> str:
    return f"{path} exists, and no batch wrote it. Move it, choose another folder, or allow it with `overwrite`."


def _inputs_in(folder: Path, jobs: Sequence[Job]) -> set[str]:
    paths = {path for job in jobs for path in input_paths(job.arguments).values()}
    return {path for path in paths if Path(path).parent == folder.resolve()}


def _has_required_fields(entry: Mapping[str, Any]) -> bool:
    has_sizes = all(isinstance(entry.get(name, {}), dict) for name in ("bytes", "hashes"))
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
