"""A built-in checkpoint that is stored as its differences from another, to keep the package small.

Its folder has the JSON files that differ, and `UPDATE`. There a matrix is an int8 difference with a scale for each
row, and any other tensor is whole. The file's metadata names the checkpoint that it updates.
"""

import atexit
import shutil
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

UPDATE = "transformer/update.safetensors"
_WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
_SCALE = ".row_scale"


@cache
def merged(folder: Path) -> Path:
    """An ordinary checkpoint in a temporary folder, which lasts as long as the process. Its bytes never vary."""
    with safe_open(folder / UPDATE, "pt") as file:
        base = folder.with_name(file.metadata()["base"])
    weights, update = load_file(base / _WEIGHTS), load_file(folder / UPDATE)
    for key, tensor in update.items():
        if tensor.dtype == torch.int8:
            weights[key] = (weights[key] + tensor * update[key + _SCALE]).to(weights[key].dtype)
        elif not key.endswith(_SCALE):
            weights[key] = tensor

    temporary = mkdtemp(prefix="omni-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    whole = Path(temporary, folder.name)
    files = {file.relative_to(home): file for home in (base, folder) for file in home.rglob("*") if file.is_file()}
    for name in files.keys() - {Path(UPDATE), Path(_WEIGHTS)}:
        (whole / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files[name], whole / name)  # without the permissions, as the package may be read-only
    save_file(weights, whole / _WEIGHTS, {"format": "pt"})
    return whole


def write_update(folder: Path, base: Path, weights: dict[str, Tensor]) -> None:
    """Stores a transformer's `weights` as an update of `base`, which must lie beside `folder` when it is merged."""
    old, update = load_file(base / _WEIGHTS), {}
    for key, weight in weights.items():
        if key not in old or weight.ndim != 2:
            update[key] = weight.half()
        elif (difference := weight.float() - old[key]).any():
            scale = difference.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
            update |= {key: (difference / scale).round().to(torch.int8), key + _SCALE: scale}
    save_file(update, folder / UPDATE, {"base": base.name})
