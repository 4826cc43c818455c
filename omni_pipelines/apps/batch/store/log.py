"""Reads the append-only logs of a batch's folder: `manifest.jsonl`, and one for each shard.

docs/reference/folders.md has the format. An entry is written before its file. So a file without one is not ours,
and is replaced only with `overwrite`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

from omni_pipelines.apps.batch.names import stays_inside
from omni_pipelines.apps.batch.store import migrate
from omni_pipelines.spec.limits import parse_json

MANIFEST_VERSION = 2
LISTED = "listed"  # marks the lines of the manifest whose files `metadata.jsonl` was given a row for
HAS_SAMPLE = ("done", "unscored")  # the statuses of an entry whose files lie under their own names
MANIFEST = "manifest.jsonl"
SHARD_LOGS = "manifest.shard-*.jsonl"
_PARTS = ("transformer", "vae")
_DTYPES = ("float32", "bfloat16", "float16")
_ENTRY_START = b'{"omni_batch"'
_REQUIRED_FIELDS = {"file": str, "status": str, "settings": dict}
_OPTIONAL_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("bytes", "hashes", "labels", "weights", "lora", "inputs", "version_1"), dict),
    **dict.fromkeys(("model", "error", "judge"), str),
    **dict.fromkeys(("time", "score"), int | float),
    "attempt": int,
    "rejected": list,
}
_REQUIRED_OF_REJECTED = {"attempt": int, "seed": int, "settings": dict, "bytes": dict}

Entry = dict[str, Any]


class _Place(NamedTuple):
    time: float
    log: IO[bytes]
    offset: int
    is_done: bool


class Entries(ExitStack):
    """The newest entry of each file, as the logs were when this was opened.

    Only an entry's place is kept in memory, since a batch may have a million entries with a long caption each.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.listed: set[str] = set()
        self._places: dict[str, _Place] = {}  # by file name
        self._superseded: dict[str, list[_Place]] = {}  # only those that said "done"
        with ExitStack() as logs:
            for path in filter(Path.exists, (folder / MANIFEST, *sorted(folder.glob(SHARD_LOGS)))):
                self._index(path, logs.enter_context(path.open("rb")))
            self.push(logs.pop_all())

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def get(self, name: str) -> Entry:
        """It is empty if there is none."""
        return _read(self._places[name]) if name in self._places else {}

    def log_of(self, name: str) -> str:
        """The name of the log that holds this file's entry."""
        return Path(self._places[name].log.name).name

    def finished(self, name: str) -> list[Entry]:
        """Every entry that says this file is done, older ones too. Compacting the logs leaves only the newest."""
        if name not in self._places:
            return []
        places = (*self._superseded.get(name, ()), self._places[name])
        return [_read(place) for place in places if place.is_done]

    def _index(self, path: Path, log: IO[bytes]) -> None:
        offset = 0
        for number, line in enumerate(log, 1):
            entry = _parsed(line.rstrip(b"\r\n"), path, number)
            if entry is not None:
                self._add(entry["file"], _Place(entry.get("time", 0), log, offset, entry["status"] == "done"))
                if entry.get(LISTED):
                    self.listed.add(entry["file"])
            offset += len(line)

    def _add(self, name: str, place: _Place) -> None:
        rival = self._places.setdefault(name, place)
        if rival is place:
            return
        # Within one log the last line counts, whatever a clock did. Between logs the time decides.
        is_newer = rival.log is place.log or place.time >= rival.time
        self._places[name], older = (place, rival) if is_newer else (rival, place)
        if is_newer and not place.is_done:  # Its row was taken out by us, and not by the user.
            self.listed.discard(name)
        if older.is_done:
            self._superseded.setdefault(name, []).append(older)


def recorded_dtypes(folder: Path, names: Iterable[str]) -> dict[str, str] | None:
    """The dtypes of the transformer and the VAE that made the newest of these files."""
    with Entries(folder) as entries:
        found = map(entries.get, names)
        done = (entry for entry in found if entry.get("status") in HAS_SAMPLE or entry.get("rejected"))
        newest: Entry = max(done, key=lambda entry: entry.get("time", 0), default={})
    dtypes = newest.get("weights", {}).get("dtype")
    if "version_1" in newest:
        dtypes = dict.fromkeys(_PARTS, migrate.dtype_of(folder / newest["file"]))
    is_known = isinstance(dtypes, dict) and all(dtypes.get(part) in _DTYPES for part in _PARTS)
    return dtypes if is_known else None


def _read(place: _Place) -> Entry:
    place.log.seek(place.offset)
    entry: Entry = parse_json(place.log.readline())
    entry.pop(LISTED, None)
    return migrate.upgraded(entry) if entry["omni_batch"] == 1 else entry


def _parsed(line: bytes, path: Path, number: int) -> Entry | None:
    try:
        entry = parse_json(line)
    except ValueError:
        starts_like_entry = line.startswith(_ENTRY_START[: len(line)])
        is_blank = not line.strip(b"\0 ")
        if starts_like_entry or is_blank:
            return None  # A kill or a full disk truncated this line, so its job runs again.
        entry = None
    version = entry.get("omni_batch") if isinstance(entry, dict) else None
    if isinstance(version, int) and version > MANIFEST_VERSION:
        raise ValueError(f"{path} is of version {version}. Upgrade omni-pipelines to go on with it.")
    if version not in (1, MANIFEST_VERSION) or not _is_well_formed(entry):
        raise ValueError(f"{path}, line {number} is not from a batch. Move the file, or choose another folder.")
    return entry


def _is_well_formed(entry: Mapping[str, Any]) -> bool:
    if not (_has_fields(entry, _REQUIRED_FIELDS) and stays_inside(entry["file"])):
        return False
    return all(_has_fields(sample, _REQUIRED_OF_REJECTED) for sample in entry.get("rejected", ()))


def _has_fields(record: Any, required: Mapping[str, type]) -> bool:
    if not (isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in required.items())):
        return False
    if not all(isinstance(record[name], kind) for name, kind in _OPTIONAL_FIELDS.items() if name in record):
        return False
    return all(map(stays_inside, record.get("bytes", ())))
