"""Writes what a folder says about its samples: the manifest's logs, the data set's index and the contact sheet."""

import json
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from omni_pipelines.apps.batch.store import sheet
from omni_pipelines.apps.batch.store.attempts import Attempts, as_rejected, rejected_name
from omni_pipelines.apps.batch.store.folder import Folder, explained
from omni_pipelines.apps.batch.store.index import OUTDATED_CORRECTIONS, Index
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, LISTED, MANIFEST, SHARD_LOGS, Entries, Entry
from omni_pipelines.media.captions import METADATA

_PUBLISHING_SHARE = 0.02  # of a run's time, at most


class Records:
    """`names` are the files of the whole batch in its order, and `own_names` those that this shard renders."""

    def __init__(self, folder: Folder, names: Iterable[str], own_names: Sequence[str] = ()) -> None:
        self.folder = folder
        self.names = dict.fromkeys(names)
        self._own_names = own_names
        self._log = f"manifest.{folder.shard.tag}.jsonl" if folder.shard else MANIFEST
        self._next_publishing = 0.0

    def append(self, entries: Iterable[Entry], log_name: str | None = None) -> None:
        path = self.folder.path / (log_name or self._log)
        with explained(path), path.open("a+b") as log:
            if log.tell():
                log.seek(-1, 2)
                if log.read(1) != b"\n":  # A kill cut the last line short.
                    log.write(b"\n")
            log.writelines(_line(entry | {"time": time.time()}) for entry in entries)

    def change(self, before: Entry, entry: Entry, log_name: str | None = None) -> None:
        """Appends the entry, then moves its sample to or from `rejected/`. A file in the way goes to `kept/`."""
        had_sample, has_sample = before["status"] in HAS_SAMPLE, entry["status"] in HAS_SAMPLE
        destinations = []
        if had_sample and not has_sample:
            destinations = [rejected_name(name, before) for name in before["bytes"]]
        elif has_sample and not had_sample:
            destinations = list(entry["bytes"])
        for name in destinations:
            self.folder.make_room_for(name)
        self.append([entry], log_name)
        if destinations:
            self.finish_moving(entry)

    def finish_moving(self, entry: Entry) -> None:
        for name, destination in list(Attempts(self.folder, None).misplaced_files(entry)):
            self.folder.move(name, destination)

    def check_index(self, entries: Entries, *, overwrite: bool) -> None:
        """Warns of what publishing will not mend. With `overwrite`, an index that no batch wrote moves to `kept/`."""
        path = self.folder.path / METADATA
        index = Index(path, entries)
        if overwrite and not index.is_ours:
            self.folder.keep(METADATA, as_name=OUTDATED_CORRECTIONS)
        elif not index.is_ours:
            warnings.warn(f"No batch wrote {path}, so it is left as it is.", stacklevel=1)
        elif index.broken_line is not None:
            start = index.broken_line.decode().strip()[:80]
            warnings.warn(f"{path} has a line that is no JSON object, which is left as it is: {start}", stacklevel=1)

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

    def publish_if_due(self) -> None:
        if time.monotonic() >= self._next_publishing:
            self.publish(compact=False)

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

    def _current(self, entries: Entries) -> Iterator[Entry]:
        """The entries of other job files, for as long as their files exist, and then those of these jobs."""
        others = (entries.get(name) for name in entries if name not in self.names)
        yield from filter(self._has_files, others)
        yield from filter(None, map(entries.get, self.names))

    def _has_files(self, entry: Entry) -> bool:
        rejected = [name for sample in entry.get("rejected", []) for name in as_rejected(sample)["bytes"]]
        return any(map(self.folder.has, [entry["file"], *rejected]))

    def _shown(self, entries: Entries) -> Iterator[Entry]:
        for entry in self._current(entries):
            if entry["status"] in HAS_SAMPLE and not self.folder.has(entry["file"]):
                entry["status"] = "pending"
            if rejected := entry.get("rejected"):
                names = (rejected_name(entry["file"], sample) for sample in rejected)
                entry["rejected"] = [
                    sample for sample, name in zip(rejected, names, strict=True) if self.folder.has(name)
                ]
            yield entry

    def _compact(self, entries: Entries, listed: set[str]) -> None:
        """A shard's log stays beside the manifest, so that folders can be merged by copying them together."""
        marked = (entry | {LISTED: True} if entry["file"] in listed else entry for entry in self._current(entries))
        self.folder.write(MANIFEST, map(_line, marked))
        if self.folder.shard is None:
            for log in self.folder.path.glob(SHARD_LOGS):
                log.unlink()
        else:
            self.folder.write(self._log, map(_line, filter(None, map(entries.get, self._own_names))))


def _line(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"
