"""A run's folder: its record, its checkpoints and its result. docs/training.md has the format."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from omni_models.loading.files import CheckpointError, read_json
from omni_models.loading.lora_files import USUAL_NAME
from omni_pipelines.apps.training.adapter import Adapter
from omni_pipelines.media.files import replacing
from omni_pipelines.spec.files import require_writable

VERSION = 1
RECORD = "training.json"
_OPTIMIZER = "optimizer.state"  # It is safetensors too. Under that suffix it would be taken for a second adapter.
_PARTIAL = ".partial-checkpoint"


class RunFolder:
    """`identity` is all that has to be equal for a run to go on from a checkpoint."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path, self.identity = path, json.loads(json.dumps(identity))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For the one process that writes. A folder with another run's checkpoints is refused."""
        require_writable(self.path / RECORD)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"Another run is using {self.path}.") from None
        with lock:
            if not self.checkpoints():
                if (self.path / USUAL_NAME).exists():
                    raise FileExistsError(
                        f"{self.path} has an adapter, and no checkpoint to go on from. Choose another folder."
                    )
                _write_json(self.path / RECORD, self.record(0, []))
            yield

    @property
    def latents(self) -> Path:
        """A run that reached no checkpoint may have left latents here, so each model has its own."""
        encoder = [self.identity.get(name) for name in ("model", "revision", "model_files", "mixed_precision")]
        return self.path / ".latents" / digest(encoder)

    def checkpoints(self) -> list[Path]:
        """The oldest first."""
        found = [path for path in self.path.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.partition("-")[2]))

    def record(self, steps: int, losses: list[float]) -> dict[str, Any]:
        return {"omni_training": VERSION, **self.identity, "steps": steps, "losses": losses}

    def losses_so_far(self) -> list[float]:
        """One for each step up to the latest checkpoint, which has to be of this very run."""
        if not self.checkpoints():
            return []
        latest = self.checkpoints()[-1]
        record = read_json(latest / RECORD)
        if record.get("omni_training") != VERSION or not isinstance(record.get("losses"), list):
            raise CheckpointError(f"{latest} is damaged, or from another program or a newer version of this package.")
        if changed := [
            f"`{name}` ({record.get(name)!r} then)"
            for name, value in self.identity.items()
            if record.get(name) != value
        ]:
            raise ValueError(f"{self.path} holds a run that differs in {', '.join(changed)}. Choose another folder.")
        return record["losses"]

    def save_checkpoint(
        self, adapter: Adapter, optimizer: torch.optim.Optimizer, losses: list[float], keep: int | None
    ) -> None:
        """The folder gets its name only once it is whole, and loses it before it is deleted."""
        partial, record = self.path / _PARTIAL, self.record(len(losses), losses)
        shutil.rmtree(partial, ignore_errors=True)
        adapter.save(partial, _without_losses(record))
        state = optimizer.state_dict()["state"]
        tensors = {f"{index}.{name}": value.cpu() for index, own in state.items() for name, value in own.items()}
        (partial / _OPTIMIZER).write_bytes(save(tensors))
        _write_json(partial / RECORD, record)
        partial.rename(self.path / f"checkpoint-{len(losses)}")
        for old in self.checkpoints()[: -keep if keep else 0]:
            shutil.rmtree(old.rename(partial))

    def restore(self, adapter: Adapter, optimizer: torch.optim.Optimizer) -> None:
        latest = self.checkpoints()[-1]
        adapter.load(latest)
        try:
            tensors = load_file(latest / _OPTIMIZER)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{latest} is damaged. Delete it to go on from the one before: {error}") from None
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = tensor.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def save_result(self, adapter: Adapter, losses: list[float]) -> None:
        record = self.record(len(losses), losses)
        adapter.save(self.path, _without_losses(record))
        _write_json(self.path / RECORD, record)


def digest(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def _without_losses(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name != "losses"}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1))
