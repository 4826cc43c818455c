"""Plans what a folder still lacks, and records each result so that a rerun can resume."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from omni_pipelines.apps.batch.jobs.each import SOURCE_LABEL
from omni_pipelines.apps.batch.jobs.job import Job
from omni_pipelines.apps.batch.store import migrate, sheet
from omni_pipelines.apps.batch.store.attempts import Attempts, Criteria, as_rejected, awaiting_render, job_name_of
from omni_pipelines.apps.batch.store.folder import Folder, explained, hash_of
from omni_pipelines.apps.batch.store.index import Index
from omni_pipelines.apps.batch.store.keys import JobKeys, Origin
from omni_pipelines.apps.batch.store.log import MANIFEST_VERSION, Entries, Entry
from omni_pipelines.apps.batch.store.records import Records
from omni_pipelines.apps.batch.tasks import Outcome, Task
from omni_pipelines.media.captions import METADATA
from omni_pipelines.media.public_names import public_settings, without_folders
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.files import ACTIONS_SUFFIX
from omni_pipelines.spec.modes import input_paths


class Manifest:
    """`jobs` is the whole batch, of which a shard renders only `own_jobs`."""

    def __init__(
        self, folder: Folder, origin: Origin, jobs: Sequence[Job], criteria: Criteria | None, *, overwrite: bool
    ) -> None:
        self.folder = folder
        self.origin = origin
        self.overwrite = overwrite
        self._keys = JobKeys(origin)
        self._attempts = Attempts(folder, criteria)
        # The entry of each unfinished job, as JSON, which takes a fraction of a dict's memory. A job that starts
        # anew has only its `key`, and the `bytes` and `hashes` of what it wrote before.
        self._planned: dict[str, str] = {}
        names = {job.name for job in jobs}
        with folder.shared_files, Entries(folder.path) as entries:
            self.jobs = [self._under_existing_name(job, names, entries) for job in jobs]
        self.own_jobs = folder.shard.select(self.jobs) if folder.shard else self.jobs
        self.records = Records(folder, (job.name for job in self.jobs), [job.name for job in self.own_jobs])

    def plan(self) -> set[str]:
        """The names of the jobs that need a render or a score. Nothing is written unless all of them can be."""
        if not (self.overwrite or sheet.is_ours(self.folder.path / sheet.SHEET)):
            raise FileExistsError(_in_the_way(self.folder.path / sheet.SHEET))
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            self._refuse_own_results_as_sources(entries)
            for job in self.own_jobs:
                self._plan_job(job, entries.get(job.name))
            if clash := self._planned.keys() & self._inputs(self.jobs):
                raise ValueError(f"{self.folder.path / min(clash)} is both an input and an output of these jobs.")
            self._warn_of_repeated_seeds(entries)
            self._warn_of_missing_judge(entries)
            self.records.check_index(entries, overwrite=self.overwrite)
            self.records.append(self._updates(entries))
            for job in self.own_jobs:  # Another threshold alone may settle a job.
                if job.name in self._planned and self._goes_on(job):
                    entry = self._entry_of(job)
                    self._advance(entry, entry)
        return set(self._planned)

    @property
    def adapter_digests(self) -> dict[str, str]:
        """What the planned jobs' keys say of their adapters."""
        return self._keys.adapters

    def next_task(self, group: Sequence[Job]) -> Task | None:
        """A group's samples are all scored before any is retried, so that a resumed run forms the same batches."""
        unfinished = [(job, self._entry_of(job)) for job in group if job.name in self._planned]
        files = {job.name: file for job, entry in unfinished if (file := self._attempts.to_score(entry))}
        if files:
            paths = {name: str(self.folder.path.absolute() / file) for name, file in files.items()}
            return Task([job for job in group if job.name in files], paths)
        return Task([_with_seed(job, entry["seed"]) for job, entry in unfinished]) if unfinished else None

    def record(self, outcome: Outcome) -> Entry | None:
        """Returns the job's entry if that was its last task. The entry has an `error` if the job failed."""
        job, entry = outcome.job, self._entry_of(outcome.job)
        error = outcome.error
        if changed := self._keys.changed_input(job):
            error = f"{changed} changed while the batch ran. Run the batch again."
        if error is not None:
            self._record_failure(job, entry, error, was_scoring=outcome.scored is not None)
            return entry | {"error": error}

        if outcome.scored is not None and outcome.score is not None:
            file = Path(outcome.scored).relative_to(self.folder.path.absolute()).as_posix()
            entry = self._advance(entry, self._attempts.with_score(entry, file, outcome.score))
        else:
            entry = self._record_render(outcome, entry)
            self._advance(entry, entry)
        return None if job.name in self._planned else entry

    def prune(self) -> list[Path] | None:
        """Removes the files that we wrote for jobs that are gone, unless they were edited or serve as inputs.

        Any unfinished job may be the successor of any of them. While there is one, nothing goes and this returns None.
        """
        with self.folder.shared_files, Entries(self.folder.path) as entries:
            resumed = (self._resumed(job, entries.get(job.name)) for job in self.jobs)
            if not all(entry and self._attempts.is_finished(entry) for entry in resumed):
                return None
            wanted = {name for job in self.jobs for name in _files_of(job)} | self._inputs(self.jobs)
            corrected = Index(self.folder.path / METADATA, entries).corrections
            gone = (entries.get(name) for name in entries if name not in self.records.names and name not in corrected)
            samples = (sample for entry in gone for sample in (entry, *map(as_rejected, entry.get("rejected", []))))
            return [self.folder.path / name for sample in samples for name in self._removed_files(sample, wanted)]

    def _record_render(self, outcome: Outcome, pending: Entry) -> Entry:
        """Appends the entry, then moves the files into place. A rerun detects an interruption from their sizes."""
        entry = pending | {
            "status": "done" if self._attempts.criteria is None else "unscored",
            "settings": public_settings(outcome.settings or {}),
            "bytes": {name: len(data) for name, data in outcome.files.items()},
            "hashes": {name: hash_of(data) for name, data in outcome.files.items()},
        }
        with ExitStack() as staging:
            for name, data in outcome.files.items():
                staging.enter_context(self.folder.writing(name, [data]))
            for name in outcome.files:
                self._keep_if_edited(name, pending)
            self.records.append([entry])
        return entry

    def _record_failure(self, job: Job, entry: Entry, error: str, *, was_scoring: bool) -> None:
        """A judge that fails takes nothing away: the samples and their earlier verdicts stay."""
        paths = [*input_paths(job.arguments).values(), str(job.arguments.get("upsample"))]
        paths += [*job.arguments.get("lora", ()), str(self.folder.path.absolute() / job.name)]
        status = entry["status"] if was_scoring else "failed"
        self.records.append([entry | {"status": status, "error": without_folders(error, paths)}])
        del self._planned[job.name]

    def _advance(self, recorded: Entry, entry: Entry) -> Entry:
        """Makes and records every decision that needs no render or score."""
        while (entry := self._attempts.following(entry)) != recorded:
            self.records.change(recorded, entry)
            recorded = entry
        if self._attempts.is_finished(entry):
            del self._planned[entry["file"]]
        else:
            self._planned[entry["file"]] = json.dumps(entry)
        return entry

    def _plan_job(self, job: Job, recorded: Entry) -> None:
        self.folder.require_inside(job.name)
        if "rejected" in recorded:  # A kill may have come between the entry and the move.
            self.records.finish_moving(recorded)
        if not self.overwrite:
            self._protect(job, recorded)
        entry = None if self.overwrite else self._resumed(job, recorded)
        if entry is None:
            earlier_files = {name: recorded[name] for name in ("bytes", "hashes") if recorded.get(name)}
            self._planned[job.name] = json.dumps({"key": self._keys.of(job), "bytes": {}} | earlier_files)
        elif not self._attempts.is_finished(entry):
            self._planned[job.name] = json.dumps(entry)

    def _resumed(self, job: Job, recorded: Entry) -> Entry | None:
        """The entry that the job goes on from, or None if it has to start anew."""
        is_whole = self.folder.is_whole(recorded)
        if not ((is_whole or recorded.get("rejected")) and self._keys.is_current(recorded, job)):
            return None
        entry = self._refreshed(job, recorded)
        return entry if is_whole or entry["status"] == "rejected" else awaiting_render(entry)

    def _refreshed(self, job: Job, recorded: Entry) -> Entry:
        """A current entry of version 1 gets today's key. It had no digest of its weights, and takes these ones'."""
        entry = {name: value for name, value in recorded.items() if name != "error"} | self._job_fields(job)
        if entry.pop("version_1", None) is not None:
            entry |= {"key": self._keys.of(job, entry), **self.origin.fields}
        return entry

    def _goes_on(self, job: Job) -> bool:
        """Whether a planned job has samples to build on."""
        return "status" in json.loads(self._planned[job.name])

    def _entry_of(self, job: Job) -> Entry:
        entry: Entry = json.loads(self._planned[job.name])
        if "status" in entry:
            return entry
        return {
            "omni_batch": MANIFEST_VERSION,
            "file": job.name,
            "status": "pending",
            "seed": job.arguments["seed"],
            "pipeline": job.pipeline,
            **self.origin.fields,
            "settings": public_settings(job.arguments),
            **self._job_fields(job),
            **entry,
        }

    def _job_fields(self, job: Job) -> Entry:
        """What an entry says of its job, and an older one can be given without a render."""
        fields: Entry = {"labels": job.labels}
        if digests := self._keys.input_digests(job):
            fields["inputs"] = digests
        if job.arguments.get("upsample"):  # The settings then hold the caption, which differs between seeds.
            fields["job_prompt"] = job.arguments["prompt"]
        return fields

    def _updates(self, entries: Entries) -> Iterator[Entry]:
        """A job's samples keep their entry until they are replaced, so a mistyped flag loses nothing."""
        for job in self.own_jobs:
            recorded = entries.get(job.name)
            if job.name not in self._planned:
                entry = self._refreshed(job, recorded)
            elif self._goes_on(job) or not (self.folder.is_whole(recorded) or recorded.get("rejected")):
                entry = self._entry_of(job)
            else:
                continue
            if entry != recorded:
                yield entry

    def _removed_files(self, entry: Entry, wanted: set[str]) -> Iterator[str]:
        for name in entry.get("bytes", {}).keys() - wanted:
            if self.folder.leads_outside(name):
                continue
            if self.folder.is_as_written(name, entry):
                self.folder.remove(name)
                yield name
            elif not entry.get("hashes") and self.folder.has_written_size(name, entry):
                self.folder.keep(name)  # The first release recorded no hashes, so this file may have been edited.
                yield name

    def _under_existing_name(self, job: Job, names: set[str], entries: Entries) -> Job:
        """Before names could have folders, `cats/a` became `cats_a`. Such a file keeps its name."""
        old_name = job.name.replace("/", "_")
        if old_name in names or job.name in entries or old_name not in entries:
            return job
        entry = entries.get(old_name)
        is_same_job = migrate.predates_folders(entry) or self._keys.is_current(entry, job)
        return replace(job, name=old_name) if is_same_job else job

    def _inputs(self, jobs: Sequence[Job]) -> set[str]:
        """The jobs' inputs that lie in the folder, by their names in it."""
        home = self.folder.path.resolve()
        paths = map(Path, {path for job in jobs for path in input_paths(job.arguments).values()})
        return {path.relative_to(home).as_posix() for path in paths if path.is_relative_to(home)}

    def _refuse_own_results_as_sources(self, entries: Entries) -> None:
        """Such a batch would grow with every run."""
        for name in sorted(self._inputs([job for job in self.jobs if SOURCE_LABEL in job.labels])):
            if SOURCE_LABEL in entries.get(job_name_of(name)).get("labels", {}):
                advice = "Narrow the glob, or use another folder."
                raise ArgumentError("`each` matches {}, which it made itself. {}", self.folder.path / name, advice)

    def _protect(self, job: Job, entry: Entry) -> None:
        """Refuses to replace another model's output, or a file that no batch wrote."""
        if (self.folder.is_whole(entry) or entry.get("rejected")) and self.origin.is_another_model_than(entry):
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

    def _warn_of_repeated_seeds(self, entries: Entries) -> None:
        """Equal rows count their seeds up only within one run, so two job files can ask for the same image."""
        seeded = [job for job in self.own_jobs if job.has_default_seed and job.name in self._planned]
        by_key = {json.loads(self._planned[job.name])["key"]: job for job in seeded if not self._goes_on(job)}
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

    def _warn_of_missing_judge(self, entries: Entries) -> None:
        if self._attempts.criteria is not None or self.overwrite or not self._planned:
            return
        found = map(entries.get, self.records.names)
        if any("judge" in sample for entry in found for sample in (entry, *entry.get("rejected", []))):
            warnings.warn(
                f"A judge has scored the samples in {self.folder.path}, but this run has none. Its new samples are "
                "kept without a score, until a run with the judge scores them.",
                stacklevel=1,
            )


def _with_seed(job: Job, seed: int) -> Job:
    return job if seed == job.arguments["seed"] else replace(job, arguments=job.arguments | {"seed": seed})


def _files_of(job: Job) -> list[str]:
    has_actions = job.pipeline == "action" or "actions" in job.arguments
    return [job.name, Path(job.name).with_suffix(ACTIONS_SUFFIX).as_posix()] if has_actions else [job.name]


def _in_the_way(path: Path) -> Message:
    return Message(
        "{} exists, and no batch wrote it. Move it, choose another folder, or allow it with `overwrite`.", path
    )
