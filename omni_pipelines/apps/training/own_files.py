"""Writes a run's files, and never loses one that somebody else wrote or edited."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_pipelines.media.files import file_digest, replacing, unused_kept_path

_WRITTEN = ".written"  # the digest of each file that a run wrote here, one on a line


class OwnFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a temporary path. The digest is noted before the file gets its name, so a crash cannot disown it."""
        path = self.folder / name
        with replacing(path) as partial:
            yield partial
            self.adopt(partial)
            if path.exists() and not self._is_ours(path):
                self.keep(path)

    def adopt(self, path: Path) -> None:
        with (self.folder / _WRITTEN).open("a") as written:
            written.write(f"{file_digest(path)}\n")

    def keep(self, path: Path) -> None:
        path.rename(unused_kept_path(self.folder, path.relative_to(self.folder)))

    def _is_ours(self, path: Path) -> bool:
        return path.is_file() and file_digest(path) in (self.folder / _WRITTEN).read_text(errors="replace")
