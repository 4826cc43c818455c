"""Identifies a checkpoint by the content of its weights, without reading 30 GB more often than it has to."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from omni_models.loading.files import BUILTIN, locate
from omni_pipelines.media.files import digest_of, file_digest, file_version
from omni_pipelines.spec.files import PathLike

WEIGHTED = ("transformer", "vae", "sound_tokenizer")


def is_built_in(name: str) -> bool:
    return name in (folder.name for folder in BUILTIN.iterdir())


def weights_digest(folder: Path, parts: Sequence[str] = WEIGHTED) -> str:
    """One SHA-256 for the safetensors files of these components. It is the same wherever the folder lies."""
    shards = _shards(folder, parts)
    names = [path.relative_to(folder).as_posix() for path in shards]
    with ThreadPoolExecutor() as pool:
        digests = dict(zip(names, pool.map(shard_digest, shards), strict=True))
    return digest_of(json.dumps(digests, sort_keys=True))


def named_weights_digest(name: PathLike, parts: Sequence[str], revision: str | None) -> str:
    """Of a Hub id, a folder or a built-in name. It downloads the weights of these components."""
    folder = locate(name, [f"{part}/*.safetensors*" for part in parts], revision=revision)
    return weights_digest(folder, parts)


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


def shard_digest(path: Path) -> str:
    # In the Hub's cache, a large file is a link to a blob that is named by its SHA-256.
    if path.is_symlink() and (blob := re.search(r"(?:^|/)blobs/([0-9a-f]{64})$", path.readlink().as_posix())):
        return blob[1]
    return file_digest(path)
