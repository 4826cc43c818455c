"""The samples that a batch's folder holds now, each with its row of `metadata.jsonl`."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from omni_pipelines.apps.batch.names import stays_inside
from omni_pipelines.apps.batch.store.folder import Folder, hash_of
from omni_pipelines.apps.batch.store.index import Index, as_text, lines_of
from omni_pipelines.apps.batch.store.log import Entries, Entry
from omni_pipelines.media.actions import read_actions
from omni_pipelines.media.captions import METADATA
from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import ACTIONS_SUFFIX, IMAGE_SUFFIXES
from omni_pipelines.spec.limits import parse_json, require_within

# The feature of `datasets` that opens each type of file. Pillow is the one to read an animated GIF or WebP.
_KINDS = dict.fromkeys((*IMAGE_SUFFIXES, ".gif"), "image") | dict.fromkeys((".mp4", ".mov", ".mkv"), "video")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Sample:
    folder: Path
    row: dict[str, Any]
    entry: Entry  # empty for a file that the user added to the index

    @property
    def name(self) -> str:
        return self.row["file_name"]

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def kind(self) -> str:
        return _KINDS[self.suffix]

    @property
    def prompt(self) -> str:
        return as_text(self.row.get("prompt")) or ""

    @property
    def actions_path(self) -> Path | None:
        """A file of that name which the batch wrote for an earlier job does not belong to this video."""
        name = self._actions_name
        was_given = "actions" in self.entry.get("settings", {})
        may_have_one = not self.entry or was_given or name in self.entry["bytes"]
        return self.folder / name if may_have_one and (self.folder / name).is_file() else None

    @property
    def has_normalized_actions(self) -> bool:
        """cosmos-framework's object always holds normalized ones."""
        is_stated = bool(self.entry.get("settings", {}).get("normalized"))
        return is_stated or (self.actions_path is not None and isinstance(read_json_file(self.actions_path), dict))

    def read(self) -> bytes:
        data = self.path.read_bytes()
        self._require_as_written(self.name, data)
        return data

    def read_actions(self) -> np.ndarray | None:
        """Float32 [steps, width]."""
        if (path := self.actions_path) is None:
            return None
        self._require_as_written(self._actions_name, path.read_bytes())
        content = read_json_file(path)
        rows = content.get("action") if isinstance(content, dict) else content  # cosmos-framework has an object.
        try:
            return read_actions(rows, widths=(), prompts=1)[0].numpy()
        except ArgumentError as error:
            raise ArgumentError("{}: {}", path, error) from None

    @property
    def _actions_name(self) -> str:
        return PurePosixPath(self.name).with_suffix(ACTIONS_SUFFIX).as_posix()

    def _require_as_written(self, name: str, data: bytes) -> None:
        if self.entry.get("hashes", {}).get(name) not in (None, hash_of(data)):
            path = self.folder / name
            raise ValueError(f"{path} is not the file that the batch wrote, so its row may not describe it.")


class Samples:
    """A snapshot that is read by number. The rows wait in a temporary file, since there may be a million long ones."""

    def __init__(self, folder: Path, entries: Entries, spool: IO[bytes]) -> None:
        self.left_out: Counter[str] = Counter()  # by the reason
        self._folder = Folder(folder, shard=None)
        self._entries = entries
        self._spool = spool
        self._offsets: list[int] = []
        for line in self._index_lines():
            if (row := self._kept_row(line)) is not None:
                self._offsets.append(spool.tell())
                spool.write(json.dumps(row).encode() + b"\n")
                require_within("jobs", len(self._offsets), folder)

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> Sample:
        self._spool.seek(self._offsets[number])
        row = json.loads(self._spool.readline())
        return Sample(self._folder.path, row, self._entries.get(row["file_name"]))

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    def _index_lines(self) -> Iterator[bytes]:
        """The index as a run would write it now. On the disk it lags behind a run that is going or was killed."""
        whole = []
        for name in self._entries:
            entry = self._entries.get(name)
            if self._is_kept(entry):
                whole.append(name)
            elif entry["status"] == "done":
                self.left_out["changed" if self._folder.has(name) else "deleted"] += 1
            else:
                self.left_out[entry["status"]] += 1

        path = self._folder.path / METADATA
        index = Index(path, self._entries)
        if index.is_ours:
            index.take_outdated(set(whole))
            yield from index.lines(whole)
        else:
            yield from lines_of(path)

    def _is_kept(self, entry: Entry) -> bool:
        return entry["status"] == "done" and self._folder.is_whole(entry)

    def _kept_row(self, line: bytes) -> dict[str, Any] | None:
        index_path = self._folder.path / METADATA
        try:
            row = _plain(parse_json(line, parse_constant=lambda _: None))
        except ValueError:
            row = None
        name = row.get("file_name") if isinstance(row, dict) else None
        if not isinstance(name, str) or not stays_inside(name):
            start = line.decode().strip()[:80]
            raise ValueError(f"Each line of {index_path} should be JSON with a `file_name` inside it: {start!r}.")
        if name in self._entries:
            return row if self._is_kept(self._entries.get(name)) else None
        if not (self._folder.path / name).is_file():
            raise FileNotFoundError(f"{index_path} has a row for {name!r}, but there is no such file.")
        if PurePosixPath(name).suffix.lower() not in _KINDS:
            raise ValueError(f"{index_path} has a row for {name!r}. An export takes {', '.join(_KINDS)}.")
        return row


@contextmanager
def open_samples(folder: Path) -> Iterator[Samples]:
    with Entries(folder) as entries, TemporaryFile() as spool:
        if next(iter(entries), None) is None:
            raise FileNotFoundError(f"{folder} is not the folder of a batch: it has no manifest.jsonl.")
        yield Samples(folder, entries, spool)


def _plain(value: Any) -> Any:
    """Without lone surrogates, which Python makes of a file name that is not UTF-8, and which no reader takes."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value) if isinstance(value, str) else value
