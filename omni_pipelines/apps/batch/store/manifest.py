"""Plans what a folder still lacks, and records each result so that a rerun can resume."""

import json
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.replica import Outcome
from omni_pipelines.apps.batch.store import migrate, sheet
from omni_pipelines.apps.batch.store.folder import Folder, explained, hash_of
from omni_pipelines.apps.batch.store.index import METADATA, OUTDATED_CORRECTIONS, Index
from omni_pipelines.apps.batch.store.keys import JobKeys, Origin
from omni_pipelines.apps.batch.store.log import LISTED, MANIFEST, MANIFEST_VERSION, SHARD_LOGS, Entries, Entry
from omni_pipelines.media.public_names import public_settings, without_folders
from omni_pipelines.spec.errors import Message
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.modes import input_paths

_PUBLISHING_SHARE = 0.02  # of a run's time, at most


class Manifest:
    """`jobs` is the whole batch, of which a shard renders only a part."""

    def __init__(self, folder: Folder, origin: Origin, jobs: Sequence[Job], *, overwrite: bool) -> None:
        self.folder = folder
        self.origin = origin
        self.overwrite = overwrite
        self._log_name = f"manifest.{folder.shard.tag}.jsonl" if folder.shard else MANIFEST
        self._keys = JobKeys(origin)
        self._planned: dict[str, Entry] = {}  # each job's `key`, and the `bytes` and `hashes` that it wrote before
        self._next_publishing = 0.0
        names = {job.name for job in jobs}
        with folder.shared_files, Entries(folder.path) as entries:
            self.jobs = [self._under_existing_name(job, names, entries) for job in jobs]
        self._names = dict.fromkeys(job.name for job in self.jobs)  # in the jobs' order

    def plan(self, own_jobs: Sequence[Job]) -> set[str]:
        """The names of the jobs that are missing or changed. Nothing is written unless all of them can be."""
        if not (self.overwrite or sheet.is_ours(self.folder.path / sheet.SHEET)):
            raise FileExistsError(_in_the_way(self.folder.path / sheet.SHEET))
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            for job in own_jobs:
                self._plan_job(job, entries.get(job.name))
            if clash := self._planned.keys() & self._inputs():
                raise ValueError(f"{self.folder.path / min(clash)} is both an input and an output of these jobs.")
            self._warn_of_repeated_seeds(own_jobs, entries)
            self._handle_foreign_index(entries)
            self._append(self._updates(own_jobs, entries))
        return set(self._planned)

    @property
    def adapter_digests(self) -> dict[str, str]:
        """What the planned jobs' keys say of their adapters."""
        return self._keys.adapters

    def record(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        recorded = [self._record(outcome) for outcome in outcomes]
        if time.monotonic() >= self._next_publishing:
            self.publish(compact=False)
        return recorded

    def _record(self, outcome: Outcome) -> Outcome:
        """Appends the entry, then moves the files into place. A rerun detects an interruption from their sizes."""
        job = outcome.job
        if changed := self._keys.changed_input(job):
            outcome = Outcome(job, error=f"{changed} changed while the batch ran. Run the batch again.")
        pending = self._pending_entry(job)
        if outcome.error is None:
            sizes = {name: len(data) for name, data in outcome.files.items()}
            hashes = {name: hash_of(data) for name, data in outcome.files.items()}
            settings = public_settings(outcome.settings or {})
            entry = pending | {"status": "done", "settings": settings, "bytes": sizes, "hashes": hashes}
        else:
            paths = [*input_paths(job.arguments).values(), str(job.arguments.get("upsample"))]
            paths += job.arguments.get("lora", ())
            entry = pending | {"status": "failed", "error": without_folders(outcome.error, paths)}

        with ExitStack() as staging:
            for name, data in outcome.files.items():
                staging.enter_context(self.folder.writing(name, [data]))
            for name in outcome.files:
                self._keep_if_edited(name, pending)
            self._append([entry])
        del self._planned[job.name]
        return outcome

    def prune(self) -> list[Path] | None:
        """Removes the files that we wrote for jobs that are gone, unless they were edited or serve as inputs.

        Any unfinished job may be the successor of any of them. While there is one, nothing goes and this returns None.
        """
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            if not all(self._is_done(job, entries.get(job.name)) for job in self.jobs):
                return None
            wanted = {name for job in self.jobs for name in _files_of(job)} | self._inputs()
            corrected = Index(self.folder.path / METADATA, entries).corrections
            gone = (entries.get(name) for name in entries if name not in self._names and name not in corrected)
            return [self.folder.path / name for entry in gone for name in self._removed_files(entry, wanted)]

    def publish(self, *, compact: bool) -> None:
        """Rewrites the contact sheet and the data set's index. With `compact`, the logs too: a line for each file."""
        with self.folder.shared_files:
            started = time.monotonic()
            with Entries(self.folder.path) as entries:
                # The index goes first, since only the logs' older lines tell its outdated rows from corrections.
                listed = self._write_index(entries)
                if compact:
                    self._compact(entries, listed)
                page = sheet.contact_sheet(self._shown(entries))
                self.folder.write(sheet.SHEET, (piece.encode(errors="replace") for piece in page))
        self._next_publishing = started + (time.monotonic() - started) / _PUBLISHING_SHARE

    @contextmanager
    def published(self) -> Iterator[None]:
        """Publishes before and after the block."""
        self.publish(compact=True)
        try:
            yield
        except BaseException:
            with suppress(OSError):  # The appended entries are enough for a rerun to resume.
                self.publish(compact=True)
            raise
        self.publish(compact=True)

    def _plan_job(self, job: Job, entry: Entry) -> None:
        if self.folder.leads_outside(job.name):
            raise ValueError(f"The name {job.name!r} leads out of {self.folder.path}, through a link.")
        if not self.overwrite:
            self._protect(job, entry)
        if self.overwrite or not self._is_done(job, entry):
            earlier_files = {name: entry[name] for name in ("bytes", "hashes") if entry.get(name)}
            self._planned[job.name] = {"key": self._keys.of(job), "bytes": {}} | earlier_files

    def _is_done(self, job: Job, entry: Entry) -> bool:
        return self.folder.is_whole(entry) and self._keys.is_current(entry, job)

    def _removed_files(self, entry: Entry, wanted: set[str]) -> Iterator[str]:
        for name in entry.get("bytes", {}).keys() - wanted:
            if self.folder.leads_outside(name):
                continue
            if self.folder.is_as_written(name, entry):
                self.folder.remove(name)
                yield name
            elif "hashes" not in entry and self.folder.has_written_size(name, entry):
                self.folder.keep(name)  # The first release recorded no hashes, so this file may have been edited.
                yield name

    def _handle_foreign_index(self, entries: Entries) -> None:
        path = self.folder.path / METADATA
        if Index(path, entries).is_ours:
            return
        if self.overwrite:
            self.folder.keep(METADATA, as_name=OUTDATED_CORRECTIONS)
        else:
            warnings.warn(f"No batch wrote {path}, so it is left as it is.", stacklevel=1)

    def _write_index(self, entries: Entries) -> set[str]:
        """Returns the files that it has a row for, or whose row the user has deleted."""
        index = Index(self.folder.path / METADATA, entries)
        if not index.is_ours:
            return set()
        done = [entry["file"] for entry in self._shown(entries) if entry["status"] == "done"]
        if outdated := index.take_outdated(set(done)):
            self.folder.keep_lines(OUTDATED_CORRECTIONS, outdated)
        self.folder.write(METADATA, index.lines(done))
        return set(done)

    def _updates(self, jobs: Sequence[Job], entries: Entries) -> Iterator[Entry]:
        """A finished file keeps its entry until it is replaced, so a mistyped flag loses nothing.

        A current entry of version 1 gets today's key. It had no digest of the weights, so it takes these weights'.
        """
        for job in jobs:
            entry = entries.get(job.name)
            if job.name not in self._planned:
                if "version_1" in entry:
                    del entry["version_1"]
                    current = {"key": self._keys.of(job, entry), **self.origin.fields}
                    yield entry | current | {"labels": job.labels, "time": time.time()}
                elif entry.get("labels", {}) != job.labels:
                    yield entry | {"labels": job.labels, "time": time.time()}
            elif not self.folder.is_whole(entry):
                yield self._pending_entry(job)

    def _pending_entry(self, job: Job) -> Entry:
        return {
            "omni_batch": MANIFEST_VERSION,
            "file": job.name,
            "status": "pending",
            "time": time.time(),
            "seed": job.arguments["seed"],
            "pipeline": job.pipeline,
            **self.origin.fields,
            "settings": public_settings(job.arguments),
            "labels": job.labels,
            **self._planned[job.name],
        }

    def _append(self, entries: Iterable[Entry]) -> None:
        path = self.folder.path / self._log_name
        with explained(path), path.open("a+b") as log:
            if log.tell():
                log.seek(-1, 2)
                if log.read(1) != b"\n":  # A kill cut the last line short.
                    log.write(b"\n")
            log.writelines(map(_line, entries))

    def _current(self, entries: Entries) -> Iterator[Entry]:
        """The entries of other job files, for as long as their files exist, and then those of these jobs."""
        others = [name for name in entries if name not in self._names and self.folder.has(name)]
        return filter(None, map(entries.get, (*others, *self._names)))

    def _shown(self, entries: Entries) -> Iterator[Entry]:
        for entry in self._current(entries):
            is_missing = entry["status"] == "done" and not self.folder.has(entry["file"])
            yield entry | {"status": "pending"} if is_missing else entry

    def _compact(self, entries: Entries, listed: set[str]) -> None:
        """A shard's log stays beside the manifest, so that folders can be merged by copying them together."""
        marked = (entry | {LISTED: True} if entry["file"] in listed else entry for entry in self._current(entries))
        self.folder.write(MANIFEST, map(_line, marked))
        if self.folder.shard is None:
            for log in self.folder.path.glob(SHARD_LOGS):
                log.unlink()
        else:
            own = (entries.get(job.name) for job in self.folder.shard.select(self.jobs))
            self.folder.write(self._log_name, map(_line, filter(None, own)))

    def _under_existing_name(self, job: Job, names: set[str], entries: Entries) -> Job:
        """Before names could have folders, `cats/a` became `cats_a`. Such a file keeps its name."""
        old_name = job.name.replace("/", "_")
        if old_name in names or job.name in entries or old_name not in entries:
            return job
        entry = entries.get(old_name)
        is_same_job = migrate.predates_folders(entry) or self._keys.is_current(entry, job)
        return replace(job, name=old_name) if is_same_job else job

    def _inputs(self) -> set[str]:
        """The jobs' inputs that lie in the folder, by their names in it."""
        home = self.folder.path.resolve()
        paths = map(Path, {path for job in self.jobs for path in input_paths(job.arguments).values()})
        return {path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)}

    def _protect(self, job: Job, entry: Entry) -> None:
        """Refuses to replace another model's output, or a file that no batch wrote."""
        if self.folder.is_whole(entry) and self.origin.is_another_model_than(entry):
            model = entry.get("model") or "another model"
            if model == self.origin.names.get("model"):
                model = f"other weights than those that are now given as {model}"
            advice = Message("Name that model, use another folder, or `overwrite`.")
            raise FileExistsError(Message("{} was made by {}. {}", self.folder.path / job.name, model, advice))
        for name in _files_of(job):
            if not entry and self.folder.has(name):
                raise FileExistsError(_in_the_way(self.folder.path / name))

    def _keep_if_edited(self, name: str, entry: Entry) -> None:
        path = self.folder.path / name
        has_content = path.exists() and path.stat().st_size > 0
        if has_content and not self.overwrite and not self.folder.is_as_written(name, entry):
            with explained(path):
                self.folder.keep(name)

    def _warn_of_repeated_seeds(self, jobs: Sequence[Job], entries: Entries) -> None:
        """Equal rows count their seeds up only within one run, so two job files can ask for the same image."""
        seeded = [job for job in jobs if job.has_default_seed and job.name in self._planned]
        by_key = {self._planned[job.name]["key"]: job for job in seeded}
        others = (entries.get(name) for name in entries if by_key and name not in self._planned)
        same_jobs = (entry for entry in others if str(entry.get("key")) in by_key)
        twins = [entry for entry in same_jobs if self.origin.has_weights_of(entry) and self.folder.has(entry["file"])]
        if twins:
            warnings.warn(
                f"{by_key[twins[0]['key']].name} has the prompt, settings and default seed of {twins[0]['file']}, so "
                f"it will look the same ({len(twins)} such in all). Give the jobs a `seed`, or put them in one job "
                "file and split that with --shard.",
                stacklevel=1,
            )


def _files_of(job: Job) -> list[str]:
    has_actions = job.pipeline == "action" or "actions" in job.arguments
    return [job.name, Path(job.name).with_suffix(ACTIONS_SUFFIX).as_posix()] if has_actions else [job.name]


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _in_the_way(path: Path) -> Message:
    return Message(
        "{} exists, and no batch wrote it. Move it, choose another folder, or allow it with `overwrite`.", path
    )
