"""Identifies a checkpoint by the content of its weights, without reading 30 GB more often than it has to."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from omni_pipelines.media.files import file_digest, file_version, replacing

WEIGHTED = ("transformer", "vae", "sound_tokenizer")
_REMEMBERED_BYTES = 2**28  # A smaller file is hashed in a fraction of a second.


def weights_digest(folder: Path, parts: Sequence[str] = WEIGHTED) -> str:
    """One SHA-256 for the safetensors files of these components. It is the same wherever the folder lies."""
    digests = {path.relative_to(folder).as_posix(): _shard_digest(path) for path in _shards(folder, parts)}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


class LoadedWeights:
    """The weight files as they were when a model was loaded. They are hashed only if somebody asks for `digest`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._versions = self._current_versions()

    @cached_property
    def digest(self) -> str | None:
        """None if the files have changed in the meantime, since they no longer say what was loaded."""
        digest = weights_digest(self.folder)
        return digest if self._current_versions() == self._versions else None

    def _current_versions(self) -> dict[Path, object]:
        return {path: file_version(path) for path in _shards(self.folder, WEIGHTED)}


def _shards(folder: Path, parts: Sequence[str]) -> list[Path]:
    return [path for part in parts for path in (folder / part).glob("*.safetensors")]


def _shard_digest(path: Path) -> str:
    # In the Hub's cache, a large file is a link to a blob that is named by its SHA-256.
    if path.is_symlink() and (blob := re.search(r"(?:^|/)blobs/([0-9a-f]{64})$", path.readlink().as_posix())):
        return blob[1]
    if path.stat().st_size < _REMEMBERED_BYTES:
        return file_digest(path)
    return _remembered_digest(path)


def _remembered_digest(path: Path) -> str:
    """Each version of a file is read once. Its digest is kept in Hugging Face's cache folder for other libraries."""
    key = hashlib.sha256(repr((path.resolve(), file_version(path))).encode()).hexdigest()
    note = Path(constants.HF_ASSETS_CACHE, "omni-pipelines", "digests", key)
    with suppress(OSError):
        return note.read_text()
    digest = file_digest(path)
    with suppress(OSError), replacing(note) as partial:  # With a read-only cache, the next process reads it again.
        partial.write_text(digest)
    return digest
