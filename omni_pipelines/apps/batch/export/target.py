"""An export's folder, which is written aside and gets its name only once it is whole."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError, Message

EXPORT_VERSION = 1
RECORD = ".omni-export.json"  # hidden, so that `datasets` does not take it for data


def require_replaceable(output: Path, *, overwrite: bool) -> None:
    if output == Path.cwd() or os.path.ismount(output):
        raise ArgumentError(
            "An export takes the place of its folder, and {} cannot move. Name a new one in it.", output
        )
    if output.exists() and not output.is_dir():
        raise FileExistsError(f"{output} is a file, and an export is a folder.")
    if not (sizes := _file_sizes(output)):
        return
    written = _recorded_sizes(output)
    if foreign := [name for name, size in sizes.items() if name != RECORD and written.get(name) != size]:
        raise FileExistsError(f"{output / foreign[0]} is not as an export wrote it. Move it, or choose another folder.")
    if not overwrite:
        raise FileExistsError(
            Message("{} holds an export. Choose another folder, or allow it with `overwrite`.", output)
        )


@contextmanager
def replacing_folder(output: Path, facts: Mapping[str, Any], *, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which becomes `output` if the block succeeds. The record holds `facts`."""
    with _work_folder(output) as work:
        new = work / "new"
        new.mkdir()
        try:
            yield new
            record = {"omni_export": EXPORT_VERSION, **facts, "bytes": _file_sizes(new)}
            (new / RECORD).write_text(json.dumps(record, indent=2))
        except OSError as error:
            if error.errno is None or error.filename:
                raise
            raise OSError(f"Cannot write {output}: {os.strerror(error.errno)}.") from error

        require_replaceable(output, overwrite=overwrite)  # Files may have come meanwhile.
        try:
            if output.exists():
                output.rename(work / "old")
            new.rename(output)
        finally:
            if not output.exists() and (work / "old").exists():
                (work / "old").rename(output)


@contextmanager
def _work_folder(output: Path) -> Iterator[Path]:
    """It lies beside the output, since a rename stays within a file system."""
    work = output.with_name(f".{output.name}.omni-partial")
    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"Another export is writing {output}. Wait for it, or use another folder.") from None
    with lock:
        try:
            for left_by_a_kill in (work / "new", work / "old"):
                shutil.rmtree(left_by_a_kill, ignore_errors=True)
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _file_sizes(folder: Path) -> dict[str, int]:
    files = sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix(): path.lstat().st_size for path in files}


def _recorded_sizes(output: Path) -> dict[str, int]:
    record = read_json_file(output / RECORD) if (output / RECORD).is_file() else None
    match record:
        case {"omni_export": version, "bytes": dict(sizes)} if version == EXPORT_VERSION:
            return sizes
    return {}
