"""Plans what a folder still lacks, and records each result so that a rerun can resume."""

import json
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from omni_pipelines.apps.batch import data_set, sheet
from omni_pipelines.apps.batch.folder import Folder, explained, hash_of
from omni_pipelines.apps.batch.jobs import Job
from omni_pipelines.apps.batch.keys import JobKeys, Origin
from omni_pipelines.apps.batch.log import MANIFEST, MANIFEST_VERSION, SHARD_LOGS, Entries, Entry
from omni_pipelines.apps.batch.replica import Outcome
from omni_pipelines.spec.files import ACTIONS_SUFFIX, input_paths

_PUBLISHING_SHARE = 0.02  # of a run's time, at most


class _Planned(NamedTuple):
    key: str
    earlier_files: Entry  # the `bytes` and `hashes` of what this job wrote before


class Manifest:
    """`jobs` is the whole batch, of which a shard renders only a part."""

    def __init__(self, folder: Folder, origin: Origin, jobs: Sequence[Job], *, overwrite: bool) -> None:
        self.folder, self.origin, self.overwrite = folder, origin, overwrite
        self._log_name = f"manifest.{folder.shard.tag}.jsonl" if folder.shard else MANIFEST
        self._keys = JobKeys(origin)
        self._planned: dict[str, _Planned] = {}
        self._next_publishing = 0.0
        with folder.shared_files, Entries(folder.path) as entries:
            self.jobs = self._under_existing_names(jobs, entries)
            self._owns_metadata = overwrite or data_set.is_ours(folder.path / data_set.METADATA, entries)
        self._names = dict.fromkeys(job.name for job in self.jobs)  # in the jobs' order

    def plan(self, own_jobs: Sequence[Job]) -> set[str]:
        """The names of the jobs that are missing or changed. Nothing is written unless all of them can be."""
        if not (self.overwrite or sheet.is_ours(self.folder.path / sheet.SHEET)):
            raise FileExistsError(_in_the_way(self.folder.path / sheet.SHEET))
        if not self._owns_metadata:
            warnings.warn(
                f"No batch wrote {self.folder.path / data_set.METADATA}, so it is left as it is.", stacklevel=1
            )
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            for job in own_jobs:
                self._plan_job(job, entries.get(job.name))
            if clash := self._planned.keys() & self._inputs():
                raise ValueError(f"{self.folder.path / min(clash)} is both an input and an output of these jobs.")
            self._warn_of_repeated_seeds(own_jobs, entries)
            self._append(self._updates(own_jobs, entries))
        return set(self._planned)

    def record(self, outcome: Outcome) -> Outcome:
        """Appends the entry, then moves the files into place. A rerun detects an interruption from their sizes."""
        job = outcome.job
        if changed := self._keys.changed_input(job):
            outcome = Outcome(job, error=f"{changed} changed while the batch ran. Run the batch again.")
        pending = self._pending_entry(job)
        if outcome.error is None:
            sizes = {name: len(data) for name, data in outcome.files.items()}
            hashes = {name: hash_of(data) for name, data in outcome.files.items()}
            entry = pending | {"status": "done", "settings": outcome.settings, "bytes": sizes, "hashes": hashes}
        else:
            entry = pending | {"status": "failed", "error": outcome.error}

        staged = {name: self.folder.stage(name, [data]) for name, data in outcome.files.items()}
        for name in staged:
            self._keep_if_edited(name, pending)
        self._append([entry])
        for name, file in staged.items():
            self.folder.place(file, name)
        del self._planned[job.name]
        return outcome

    def prune(self) -> list[Path]:
        """Removes the files that we wrote for jobs that are gone, unless they were edited or serve as inputs."""
        removed, inputs = [], self._inputs()
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            wanted = {name for job in self.jobs for name in _files_of(job)} | inputs
            for entry in (entries.get(name) for name in entries if name not in self._names):
                for name in entry.get("bytes", {}).keys() - wanted:
                    if not self.folder.leads_outside(name) and self.folder.is_as_written(name, entry):
                        self.folder.remove(name)
                        removed.append(self.folder.path / name)
        return removed

    def publish(self, *, compact: bool) -> None:
        """Rewrites the contact sheet and the data set's index. With `compact`, the logs too: a line for each file."""
        with self.folder.shared_files:
            started = time.monotonic()
            with Entries(self.folder.path) as entries:
                if compact:
                    self._compact(entries)
                self.folder.write(sheet.SHEET, sheet.contact_sheet(self._shown(entries)))
                if self._owns_metadata:
                    self.folder.write(data_set.METADATA, data_set.metadata_lines(lambda: self._shown(entries)))
        self._next_publishing = started + (time.monotonic() - started) / _PUBLISHING_SHARE

    def publish_if_due(self) -> None:
        if time.monotonic() >= self._next_publishing:
            self.publish(compact=False)

    def _plan_job(self, job: Job, entry: Entry) -> None:
        if self.folder.leads_outside(job.name):
            raise ValueError(f"The name {job.name!r} leads out of {self.folder.path}, through a link.")
        is_whole = self.folder.is_whole(entry)
        if not self.overwrite:
            self._protect(job, entry, is_whole)
        if self.overwrite or not is_whole or not self._keys.is_current(entry, job):
            earlier_files = {name: entry[name] for name in ("bytes", "hashes") if entry.get(name)}
            self._planned[job.name] = _Planned(self._keys.of(job), earlier_files)

    def _updates(self, jobs: Sequence[Job], entries: Entries) -> Iterator[Entry]:
        """A finished file keeps its entry until it is replaced, so a mistyped flag loses nothing."""
        for job in jobs:
            entry = entries.get(job.name)
            if job.name not in self._planned:
                if entry.get("labels", {}) != job.labels:
                    yield entry | {"labels": job.labels, "time": time.time()}
            elif not self.folder.is_whole(entry):
                yield self._pending_entry(job)

    def _pending_entry(self, job: Job) -> Entry:
        planned = self._planned[job.name]
        return {
            "omni_batch": MANIFEST_VERSION,
            "file": job.name,
            "status": "pending",
            "time": time.time(),
            "seed": job.arguments["seed"],
            "key": planned.key,
            "pipeline": job.pipeline,
            **self.origin.keyed,
            "weights": self.origin.weights,
            "settings": job.arguments,
            "labels": job.labels,
            "bytes": {},
            **planned.earlier_files,
        }

    def _append(self, entries: Iterable[Entry]) -> None:
        path = self.folder.path / self._log_name
        with explained(path), path.open("a+b") as log:
            if log.tell():
                log.seek(-1, 2)
                if log.read(1) != b"\n":  # A kill cut the last line short.
                    log.write(b"\n")
            log.writelines(_line(entry).encode() for entry in entries)

    def _current(self, entries: Entries) -> Iterator[Entry]:
        """The entries of other job files, for as long as their files exist, and then those of these jobs."""
        others = [name for name in entries if name not in self._names and self.folder.has(name)]
        for name in (*others, *self._names):
            if name in entries:
                yield entries.get(name)

    def _shown(self, entries: Entries) -> Iterator[Entry]:
        for entry in self._current(entries):
            is_missing = entry["status"] == "done" and not self.folder.has(entry["file"])
            yield entry | {"status": "pending"} if is_missing else entry

    def _compact(self, entries: Entries) -> None:
        """A shard's log stays beside the manifest, so that folders can be merged by copying them together."""
        self.folder.write(MANIFEST, map(_line, self._current(entries)))
        if self.folder.shard is None:
            for log in self.folder.path.glob(SHARD_LOGS):
                log.unlink()
        else:
            own = (entries.get(job.name) for job in self.folder.shard.select(self.jobs))
            self.folder.write(self._log_name, map(_line, filter(None, own)))

    def _under_existing_names(self, jobs: Sequence[Job], entries: Entries) -> list[Job]:
        """Before names could have folders, `cats/a` became `cats_a`. Such a file keeps its name."""
        names = {job.name for job in jobs}

        def existing(job: Job) -> Job:
            flat = job.name.replace("/", "_")
            if flat in names or job.name in entries or flat not in entries:
                return job
            entry = entries.get(flat)
            return replace(job, name=flat) if "weights" not in entry or self._keys.is_current(entry, job) else job

        return [existing(job) for job in jobs]

    def _inputs(self) -> set[str]:
        """The jobs' inputs that lie in the folder, by their names in it."""
        home = self.folder.path.resolve()
        paths = map(Path, {path for job in self.jobs for path in input_paths(job.arguments).values()})
        return {path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)}

    def _protect(self, job: Job, entry: Entry, is_whole: bool) -> None:
        """Refuses to replace another model's output, or a file that no batch wrote."""
        own_model = self.origin.keyed["model"]
        if is_whole and entry.get("model", own_model) != own_model:
            made_by = f"{self.folder.path / job.name} was made by {entry['model']}."
            raise FileExistsError(f"{made_by} Name that model, use another folder, or `overwrite`.")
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
        """Equal rows count their seeds up only within one run, so two job files can ask for the same picture."""
        by_key = {
            self._planned[job.name].key: job for job in jobs if job.has_default_seed and job.name in self._planned
        }
        others = (entries.get(name) for name in entries if by_key and name not in self._planned)
        twins = [entry for entry in others if str(entry.get("key")) in by_key and self.folder.has(entry["file"])]
        if twins:
            warnings.warn(
                f"{by_key[twins[0]['key']].name} has the prompt, settings and default seed of {twins[0]['file']}, so "
                f"it will look the same ({len(twins)} such in all). Give the jobs a `seed`, or put them in one job "
                "file and split that with --shard.",
                stacklevel=1,
            )


def _files_of(job: Job) -> list[str]:
    actions = Path(job.name).with_suffix(ACTIONS_SUFFIX).as_posix() if job.pipeline == "action" else None
    return [job.name, actions] if actions else [job.name]


def _line(entry: Entry) -> str:
    return json.dumps(entry) + "\n"


def _in_the_way(path: Path) -> str:
    return f"{path} exists, and no batch wrote it. Move it, choose another folder, or allow it with `overwrite`."
