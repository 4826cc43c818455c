"""The one way to write files atomically, and to notice that a file was written to. It imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self


class FileVersion(NamedTuple):
    inode: int
    size: int
    modified: int  # in nanoseconds
    changed: int  # Unlike `modified`, this shows a copy made with `cp -p`. It also moves with the permissions.

    @classmethod
    def of(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def was_written_since(self, earlier: Self) -> bool:
        return (self.size, self.modified) != (earlier.size, earlier.modified)


@contextmanager
def staged(folder: Path, prefix: str = ".") -> Iterator[Path]:
    """Yields a temporary folder inside `folder`. If the block succeeds, its files move to the same places there.

    The old files stay readable until then, which matters when weights are memory-mapped from them.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=prefix, dir=folder) as aside:
        yield Path(aside)
        for file in sorted(filter(Path.is_file, Path(aside).rglob("*"))):
            target = folder / file.relative_to(aside)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
