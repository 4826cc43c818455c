"""A run's folder: its record, its checkpoints and its result. docs/reference/folders.md has the format."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from omni_pipelines import CheckpointError
from omni_pipelines.apps.training.adapter import ADAPTER_FILE, Adapter, read_weights
from omni_pipelines.media.files import file_digest, json_digest, replacing, require_writable, unused_kept_path
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import parse_json

VERSION = 2
RECORD = "training.json"
LOSS_PLOT = "loss.png"
LATENTS = ".latents"
_OPTIMIZER = "optimizer.state"  # It is safetensors too. Under that suffix it would be taken for a second adapter.
_PARTIAL = ".partial-checkpoint"
_WRITTEN = ".written"  # the digest of each file that a run wrote here, one on a line


def read_record(folder: Path) -> dict[str, Any] | None:
    """The record of any version in a run's or a checkpoint's folder. Another program's training.json is none."""
    try:
        record = parse_json((folder / RECORD).read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) and "omni_training" in record else None


def holds_a_run(folder: Path) -> bool:
    return read_record(folder) is not None


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def latest_record(folder: Path) -> dict[str, Any] | None:
    """That of the latest checkpoint, if there is one."""
    if not (checkpoints := checkpoints_in(folder)):
        return None
    record = read_record(checkpoints[-1]) or {}
    if record.get("omni_training") not in (1, VERSION) or not isinstance(record.get("losses"), list):
        raise CheckpointError(f"{checkpoints[-1]} is damaged, or from another program or a newer version of this one.")
    return record


class RunFolder:
    """`identity` is all that has to be equal for a run to go on from a checkpoint."""

    def __init__(self, path: Path, identity: dict[str, Any]) -> None:
        self.path = path
        self.identity = json.loads(json.dumps(identity))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """For the one process that writes. A folder with files that a new run would write over is refused."""
        require_writable(self.path / RECORD)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise FileExistsError(f"Another run is using {self.path}.") from None
        with lock:
            if not self.checkpoints():
                self._require_unused()
            yield

    def _require_unused(self) -> None:
        if (self.path / ADAPTER_FILE).exists():
            raise FileExistsError(
                f"{self.path} has an adapter, and no checkpoint to go on from. Choose another folder."
            )
        if holds_a_run(self.path):
            return
        for pattern in (RECORD, LOSS_PLOT, "validation/step-*.png"):
            for path in self.path.glob(pattern):
                raise FileExistsError(f"No training run wrote {path}. Move it, or choose another folder.")

    @property
    def latents(self) -> Path:
        """A run that reached no checkpoint may have left latents here, so each model and dtype has its own."""
        return self.path / LATENTS / json_digest([self.identity["model_files"], self.identity["dtype"]])

    def checkpoints(self) -> list[Path]:
        return checkpoints_in(self.path)

    def require_same_run(self, record: dict[str, Any]) -> None:
        differing = [name for name, value in self.identity.items() if record.get(name) != value]
        if differing:
            listed = Message.join(", ", [Message("`{}` ({!r} then)", name, record.get(name)) for name in differing])
            raise ArgumentError("{} holds a run that differs in {}. Choose another folder.", self.path, listed)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a temporary path. A file of this name that somebody else wrote or edited moves to `kept/`."""
        path = self.path / name
        with replacing(path) as partial:
            yield partial
            self.adopt(partial)  # before the file gets its name, so that a crash cannot disown it
            is_ours = path.is_file() and file_digest(path) in (self.path / _WRITTEN).read_text(errors="replace")
            if path.exists() and not is_ours:
                self._keep(path)

    def adopt(self, path: Path) -> None:
        with (self.path / _WRITTEN).open("a") as written:
            written.write(f"{file_digest(path)}\n")

    def _keep(self, path: Path) -> None:
        path.rename(unused_kept_path(self.path, path.relative_to(self.path)))

    def save_record(self, losses: list[float]) -> None:
        with self.writing(RECORD) as partial:
            partial.write_text(json.dumps(self._record(losses), indent=1))

    def save_checkpoint(
        self, adapter: Adapter, optimizer: torch.optim.Optimizer, losses: list[float], keep: int | None
    ) -> None:
        """The folder gets its name only once it is whole, and loses it before it is deleted."""
        partial = self.path / _PARTIAL
        record = self._record(losses)
        shutil.rmtree(partial, ignore_errors=True)
        adapter.save(partial, {name: value for name, value in record.items() if name != "losses"})
        state = optimizer.state_dict()["state"]
        tensors = {f"{index}.{name}": value.cpu() for index, own in state.items() for name, value in own.items()}
        for name, content in ((_OPTIMIZER, save(tensors)), (RECORD, json.dumps(record, indent=1).encode())):
            with replacing(partial / name) as file:  # It names the file if the disk is full.
                file.write_bytes(content)
        partial.rename(self.path / f"checkpoint-{len(losses)}")
        for old in self.checkpoints()[: -keep if keep else 0]:
            self._delete_checkpoint(old)

    def _delete_checkpoint(self, checkpoint: Path) -> None:
        if checkpoint.is_symlink() or not holds_a_run(checkpoint):
            return
        for path in list(checkpoint.iterdir()):
            if path.name not in (ADAPTER_FILE, _OPTIMIZER, RECORD):
                self._keep(path)
        shutil.rmtree(checkpoint.rename(self.path / _PARTIAL))

    def restore(self, adapter: Adapter, optimizer: torch.optim.Optimizer) -> None:
        latest = self.checkpoints()[-1]
        adapter.assign(read_weights(latest / ADAPTER_FILE))
        try:
            tensors = load_file(latest / _OPTIMIZER)
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"{latest} is damaged. Delete it to go on from the one before: {error}") from None
        state: dict[int, dict[str, torch.Tensor]] = {}
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            state.setdefault(int(index), {})[name] = tensor.clone()
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def finish(self, losses: list[float]) -> None:
        """The last checkpoint's adapter becomes the result. The latents go, since a VAE turns them back into photos."""
        last = self.checkpoints()[-1] / ADAPTER_FILE
        read_weights(last)  # A damaged one must not replace a good result.
        with self.writing(ADAPTER_FILE) as partial:
            shutil.copyfile(last, partial)
        self.save_record(losses)
        for folder in (self.path / LATENTS).glob("[0-9a-f]" * 32):
            shutil.rmtree(folder)
        with suppress(OSError):  # It is not there, or holds something else.
            (self.path / LATENTS).rmdir()

    def _record(self, losses: list[float]) -> dict[str, Any]:
        return {"omni_training": VERSION, **self.identity, "steps": len(losses), "losses": losses}
