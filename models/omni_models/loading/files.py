"""Finds, reads and writes checkpoint files: JSON and safetensors, never pickle."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatch
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_cached_repo_tree, snapshot_download, split_torch_state_dict_into_shards
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HFValidationError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from omni_models.loading.updates import UPDATE, merged
from omni_models.runtime.files import FileVersion, staged
from omni_models.runtime.mapped_files import MappedFiles
from omni_models.runtime.rollback import deferred_interrupts

BUILTIN = Path(__file__).parent.parent / "builtin"
WEIGHTS = "diffusion_pytorch_model"
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


class CheckpointError(OSError):
    """A checkpoint is missing, damaged, or not one that this package runs."""


def locate(
    name: str | os.PathLike[str], patterns: Sequence[str], optional: Sequence[str] = (), **hub_options: Any
) -> Path:
    """The folder of a built-in name, a local path or a Hub id. Only files that match `patterns` are downloaded.

    `optional` files change results where a repository has them, so a cache must have them or show that there are none.
    """
    if unknown_options := sorted(hub_options.keys() - set(HUB_OPTIONS)):
        raise TypeError(f"`{unknown_options[0]}` is not an option here. The Hub's are {', '.join(HUB_OPTIONS)}.")
    builtin = sorted(folder.name for folder in BUILTIN.glob("*"))
    folder = _built_in_or_local(str(name)) if name in builtin else Path(name).expanduser()
    if folder.is_dir():
        if hub_options.get("revision") is not None:
            raise ValueError(f"`revision` selects a version on the Hub, but {str(name)!r} is on this machine.")
        return folder
    unknown = f"{str(name)!r} is not a folder, a built-in model ({', '.join(builtin)}) or a Hub repository"
    if not isinstance(name, str) or "/" not in name:
        raise CheckpointError(f"{unknown}.")
    try:
        folder = Path(snapshot_download(name, allow_patterns=[*patterns, *optional], **hub_options))
    except HFValidationError as error:
        raise CheckpointError(f"{unknown}.") from error
    except RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no `revision` {hub_options.get('revision')!r}.") from error
    except IncompleteSnapshotError as error:
        raise CheckpointError(f"The cache lacks files of {name}. Load it once with a network. {error}") from error
    except (RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        raise CheckpointError(f"{unknown} that can be reached: {error}") from error
    absent = ", ".join(file for file in optional if not (folder / file).exists())
    if absent and folder.parent.name == "snapshots" and not _has_listing(name, folder):
        raise CheckpointError(f"The cache does not show whether {name} has {absent}. Load it once with a network.")
    return folder


def _built_in_or_local(name: str) -> Path:
    """As in diffusers, a local checkpoint comes first. A folder of results with that name is none."""
    if not any(Path(name, file).is_file() for file in ("model_index.json", "config.json")):
        return merged(BUILTIN / name) if (BUILTIN / name / UPDATE).exists() else BUILTIN / name
    warnings.warn(f"{name!r} is the folder of that name here, and not the built-in model.", stacklevel=1)
    return Path(name)


def _has_listing(name: str, snapshot: Path) -> bool:
    """Without a network, only the cached list of a repository's files tells a missing file from one never there."""
    try:
        get_cached_repo_tree(name, revision=snapshot.name, cache_dir=snapshot.parents[2])
    except CachedRepoTreeNotFoundError:
        return False
    return True


def missing_bytes(name: str, folder: Path, patterns: Sequence[str]) -> int | None:
    """How much `locate` would still download for these patterns. `folder` is from `locate`, and None means local."""
    if folder.parent.name != "snapshots" or Path(name).expanduser().is_dir():
        return None
    listing = get_cached_repo_tree(name, revision=folder.name, cache_dir=folder.parents[2])
    wanted = [file for file in listing if any(fnmatch(file.path, pattern) for pattern in patterns)]
    return sum(file.size for file in wanted if not (folder / file.path).exists())


def chosen_dtype(*spellings: torch.dtype | str | None) -> torch.dtype | None:
    """From `torch_dtype` and `dtype`. None and "auto" leave it to the checkpoint."""
    given = {str(dtype).removeprefix("torch.") for dtype in spellings} - {"None", "auto"}
    if len(given) > 1 or not given <= {"float32", "bfloat16", "float16"}:
        shown = " and ".join(sorted(given))
        raise ValueError(f"`torch_dtype` should be torch.float32, torch.bfloat16 or torch.float16 (got {shown}).")
    return getattr(torch, given.pop()) if given else None


@contextmanager
def checking(subject: object) -> Iterator[None]:
    """Turns pydantic's faults in a config into a `CheckpointError` of one line."""
    try:
        yield
    except ValidationError as error:
        causes = []
        for fault in error.errors():
            location = ".".join(map(str, fault["loc"]))
            causes.append(f"{location} {fault['msg'].removeprefix('Value error, ')}".strip())
        raise CheckpointError(f"{subject} cannot be used: {'; '.join(causes)}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json also takes a BOM and UTF-16
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class WeightFiles:
    """A component's safetensors: one file, or the shards that its index names. Tensors are memory-mapped."""

    def __init__(self, folder: Path, stem: str = WEIGHTS, *, strip: str = "") -> None:
        index = folder / f"{stem}.safetensors.index.json"
        shards = [f"{stem}.safetensors"]
        if index.exists():
            homes = read_json(index).get("weight_map")
            if not homes or not isinstance(homes, dict) or not all(isinstance(name, str) for name in homes.values()):
                raise CheckpointError(f"{index} has no `weight_map` from tensors to files.")
            shards = sorted(set(homes.values()))
        if missing := [shard for shard in shards if not (folder / shard).is_file()]:
            raise CheckpointError(f"{folder} lacks {', '.join(missing)}. Is the download complete?")
        self.folder = folder
        self.shapes: dict[str, torch.Size] = {}
        self._homes: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its key in that file
        self._versions = {(folder / shard).absolute(): FileVersion.of(folder / shard) for shard in shards}
        for path in self._versions:
            with self._open(path) as file:
                for key in file.offset_keys():
                    shape = file.get_slice(key).get_shape()
                    # Some writers store a scale with shape [1] and others as a scalar. Here it is always a scalar.
                    is_scale = key.endswith("_scale") and shape == [1]
                    name = key.removeprefix(strip)
                    self.shapes[name] = torch.Size(() if is_scale else shape)
                    self._homes[name] = (path, key)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Reads tensors through a fresh memory map, which is released with them."""
        tensors: dict[str, Tensor] = {}
        in_file_order = sorted(keys, key=self._homes.__getitem__)
        for path, group in groupby(in_file_order, lambda key: self._homes[key][0]):
            with self._open(path) as file:
                for key in group:
                    _, stored_key = self._homes[key]
                    tensor = file.get_tensor(stored_key)
                    tensors[key] = tensor.view(()) if self.shapes.get(key) == () else tensor
        return tensors

    def dtype_of(self, key: str) -> torch.dtype:
        return self.read([key])[key].dtype

    def mapped_by(self, model: nn.Module) -> MappedFiles:
        return MappedFiles(self._versions, model)

    @contextmanager
    def _open(self, path: Path) -> Iterator[safe_open]:
        if not path.exists() or FileVersion.of(path).was_written_since(self._versions[path]):
            raise CheckpointError(f"{path} has changed since the model was loaded from it. Load the model again.")
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise CheckpointError(f"{path} is cut short, damaged or a Git LFS pointer: {error}") from error


@contextmanager
def staged_weights(folder: Path) -> Iterator[Path]:
    """`staged` for a checkpoint. A mix of old and new shards would load without an error, so none is left."""
    with ExitStack() as uninterrupted:
        with staged(folder) as aside:
            try:
                yield aside
            except SafetensorError as error:
                raise OSError(f"Cannot write in {folder}: {error}") from error
            uninterrupted.enter_context(deferred_interrupts())
            written = {folder / file.relative_to(aside) for file in aside.rglob(f"{WEIGHTS}*")}
        for home in {file.parent for file in written}:
            present = {*home.glob(f"{WEIGHTS}-*.safetensors"), *home.glob(f"{WEIGHTS}.safetensors*")}
            for stale in present - written:  # from an earlier save
                stale.unlink()


def write_weights(folder: Path, weights: dict[str, Tensor], max_shard_size: int | str) -> None:
    """Writes safetensors shards.

    The Hub's own writer is not used, because it treats fused weights, which share one storage, as duplicates.
    """
    sizes = {key: torch.empty_like(weight, device="meta") for key, weight in weights.items()}
    pattern = WEIGHTS + "{suffix}.safetensors"
    split = split_torch_state_dict_into_shards(sizes, filename_pattern=pattern, max_shard_size=max_shard_size)
    for name, keys in split.filename_to_tensors.items():
        save_file({key: weights[key].cpu().contiguous() for key in keys}, folder / name, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{WEIGHTS}.safetensors.index.json", index)


def check_weights(folder: Path, found: Mapping[str, Sequence[int]], expected: Mapping[str, Sequence[int]]) -> None:
    """Raises if names or shapes differ. `found` and `expected` map each tensor's name to its shape."""
    misshapen = [
        f"{key} is {list(shape)} for {list(expected[key])}"
        for key, shape in found.items()
        if key in expected and shape != expected[key]
    ]
    faults = {
        "missing": sorted(expected.keys() - found.keys()),
        "unexpected": sorted(found.keys() - expected.keys()),
        "misshapen": misshapen,
    }
    lines = []
    for fault, keys in faults.items():
        if keys:
            examples = [*keys[:3], "..."] if len(keys) > 3 else keys
            lines.append(f"{len(keys)} {fault} ({', '.join(examples)})")
    if lines:
        raise CheckpointError(f"The weights in {folder} do not fit its config.json: {'; '.join(lines)}.")
