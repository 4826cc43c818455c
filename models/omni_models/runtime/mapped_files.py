"""Notices a write to a file from which weights are memory-mapped, since that changes the weights themselves."""

from collections.abc import Mapping
from pathlib import Path
from weakref import WeakSet

from torch import UntypedStorage, nn

from omni_models.runtime.files import FileVersion


class MappedFiles:
    """The files that a model has just been loaded from. They matter for as long as one of its weights is mapped."""

    def __init__(self, versions: Mapping[Path, FileVersion], model: nn.Module) -> None:
        self._versions = {path.resolve(): version for path, version in versions.items()}
        self._mapped: WeakSet[UntypedStorage] = WeakSet()
        self.watch(model)

    def watch(self, module: nn.Module) -> None:
        plain = [weight for weight in module.parameters() if type(weight) is nn.Parameter and weight.is_cpu]
        storages = [weight.untyped_storage() for weight in plain]
        self._mapped.update(storage for storage in storages if not storage.resizable())  # torch's own can grow

    def require_unchanged(self) -> None:
        if not self._mapped:
            return
        for path, loaded in self._versions.items():
            now = FileVersion.of(path) if path.exists() else loaded
            # A file that was deleted, or replaced by a new one, keeps its old bytes for those who have mapped it.
            if now.inode == loaded.inode and now.was_written_since(loaded):
                raise OSError(f"{path} was overwritten after the model was loaded from it. Load the model again.")
