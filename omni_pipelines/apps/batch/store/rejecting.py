"""Rejects samples by hand."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from omni_pipelines.apps.batch.store import sheet
from omni_pipelines.apps.batch.store.attempts import job_name_of, rejected_name, set_aside
from omni_pipelines.apps.batch.store.folder import Folder
from omni_pipelines.apps.batch.store.log import HAS_SAMPLE, MANIFEST, Entries, Entry
from omni_pipelines.apps.batch.store.records import Records
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import PathLike


def reject_samples(files: PathLike | Iterable[PathLike]) -> list[Path]:
    """Move a batch's samples to its `rejected/` and out of its index. The batch's next run replaces them.

    Returns their new paths. If one of the files is no finished sample, none is moved. The next run renders their jobs
    with new seeds, with or without a judge. While a run is writing to the folder, this is refused.
    """
    names_by_folder: dict[Path, dict[str, None]] = defaultdict(dict)
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        folder, name = _locate(file)
        names_by_folder[folder][name] = None

    with ExitStack() as stack:
        checked = []
        for path, names in names_by_folder.items():
            store = Folder(path, None)
            stack.enter_context(store.locked())
            if not sheet.is_ours(path / sheet.SHEET):
                raise FileExistsError(f"{path / sheet.SHEET} exists, and no batch wrote it. Move it first.")
            with Entries(path) as entries:
                chosen = [(_sample_entry(store, entries, name), entries.log_of(name)) for name in names]
                records = Records(store, entries)
                records.check_index(entries, overwrite=False)
                checked.append((records, chosen))

        moved = []
        for records, chosen in checked:
            moved += [_reject(records, entry, log_name) for entry, log_name in chosen]
            records.publish(compact=False)
    return moved


def _locate(file: PathLike) -> tuple[Path, str]:
    """The nearest batch folder above the file, and the file's name in it."""
    given = Path(file).expanduser()
    path = given.parent.resolve() / given.name
    for folder in path.parents:
        if (folder / MANIFEST).is_file():
            return folder, path.relative_to(folder).as_posix()
    raise ArgumentError("{} is not in a batch's folder: there is no {} beside it or above it.", given, MANIFEST)


def _sample_entry(folder: Folder, entries: Entries, name: str) -> Entry:
    entry, path = entries.get(name), folder.path / name
    if not entry and job_name_of(name) in entries:
        raise ArgumentError("{} is rejected already.", path)
    if not entry:
        raise ArgumentError("{} is not one of the images or videos that the batch in {} wrote.", path, folder.path)
    is_there = entry["status"] in HAS_SAMPLE and path.is_file()
    was_rejected = entry["status"] not in HAS_SAMPLE and entry.get("rejected")
    if not (is_there or was_rejected):
        raise ArgumentError("{} is not rendered, so there is nothing to reject.", path)
    if is_there:
        folder.require_inside(rejected_name(name, entry))
    return entry


def _reject(records: Records, entry: Entry, log_name: str) -> Path:
    """The entry goes to the log that held the one before it, so that shards' folders can still be merged."""
    folder = records.folder
    if entry["status"] in HAS_SAMPLE:
        # A file that the user has edited moves too.
        sizes = {name: (folder.path / name).stat().st_size for name in entry["bytes"] if folder.has(name)}
        before, entry = entry, set_aside(entry | {"bytes": sizes}, by_hand=True)
        records.change(before, entry, log_name)
    else:  # The same command ran before, and may have been stopped.
        records.finish_moving(entry)
    return folder.path / rejected_name(entry["file"], entry["rejected"][-1])
