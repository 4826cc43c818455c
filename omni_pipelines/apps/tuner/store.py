"""Keeps the tuner's finished runs on disk, so that it goes on after it was killed."""

from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import torch

from omni_pipelines.media.files import json_digest, replacing

FOLDER = ".tuning"
_VERSION = 1


class Store(MutableMapping[str, Any]):
    """A dict of tensors and plain data. Whatever its runs depend on is in `work`, and so other work starts anew."""

    def __init__(self, output: Path, work: object) -> None:
        self.folder = output / FOLDER / f"v{_VERSION}-{json_digest(work)}"

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise KeyError(key)
        return torch.load(self._path(key), weights_only=True)

    def __setitem__(self, key: str, value: Any) -> None:
        with replacing(self._path(key)) as partial:
            torch.save(value, partial)

    def __delitem__(self, key: str) -> None:
        self._path(key).unlink()

    def __contains__(self, key: object) -> bool:
        return self._path(str(key)).exists()

    def __iter__(self) -> Iterator[str]:
        return (unquote(path.stem) for path in self.folder.glob("*.pt"))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _path(self, key: str) -> Path:
        return self.folder / f"{quote(key, safe='')}.pt"
