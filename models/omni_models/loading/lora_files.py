"""Finds, reads and writes adapter files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from omni_models.loading.files import HUB_OPTIONS, CheckpointError, locate, read_json, staged_weights

USUAL_NAME = "pytorch_lora_weights.safetensors"
_METADATA_KEY = "lora_adapter_metadata"

AdapterSource = str | os.PathLike[str] | Mapping[str, Tensor]


def read_adapter(
    source: AdapterSource, weight_name: str | None = None, subfolder: str | None = None, **hub_options: Any
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors, and the `LoraConfig` from diffusers' metadata or from peft's file."""
    if hub_options.pop("use_safetensors", None) is False:
        raise ValueError("`use_safetensors` cannot be turned off: pickles are not read.")
    if unknown := sorted(hub_options.keys() - set(HUB_OPTIONS)):
        known = ", ".join(("adapter_name", "hotswap", "weight_name", "subfolder", *HUB_OPTIONS))
        raise TypeError(f"`{unknown[0]}` is not an option for loading an adapter. The options are {known}.")
    if isinstance(source, Mapping):
        if weight_name or subfolder or hub_options.get("revision"):
            raise ValueError("`weight_name`, `subfolder` and `revision` do not go with a dict of tensors.")
        return {key: torch.as_tensor(tensor) for key, tensor in source.items()}, {}

    path = _find_file(source, weight_name, subfolder or "", hub_options)
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            config = dict(json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}")))
    except (SafetensorError, ValueError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged or no .safetensors file; pickles are not read: {error}") from None
    peft_config = path.with_name("adapter_config.json")
    has_peft_keys = any(key.startswith("base_model.model.") for key in tensors)
    if not config and (path.stem == "adapter_model" or (has_peft_keys and peft_config.exists())):
        config = read_json(peft_config)
    return tensors, config


def _find_file(
    source: str | os.PathLike[str], weight_name: str | None, subfolder: str, hub_options: Mapping[str, Any]
) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        if subfolder or weight_name not in (None, path.name):
            raise ValueError(f"`weight_name` and `subfolder` choose a file in a folder, but {path} is a file.")
        return path
    if path.suffix == ".safetensors":
        raise FileNotFoundError(f"There is no file {path}.")
    patterns = [f"{subfolder}/{name}".lstrip("/") for name in (weight_name or "*.safetensors", "adapter_config.json")]
    folder = locate(source, patterns, **hub_options) / subfolder
    files = [folder / weight_name] if weight_name else sorted(folder.glob("*.safetensors"))
    if len(files) != 1 or not files[0].is_file():
        raise CheckpointError(f"{folder} should hold one .safetensors file, or `weight_name` should name one.")
    return files[0]


def write_adapter(
    folder: str | os.PathLike[str],
    weight_name: str | None,
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    notes: Mapping[str, str] | None = None,
) -> None:
    """`notes` are further entries of the file's header."""
    metadata = {"format": "pt", **(notes or {})}
    if config:
        metadata[_METADATA_KEY] = json.dumps(dict(config), default=sorted)  # A `LoraConfig` holds sets.
    on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    with staged_weights(Path(folder).expanduser()) as aside:
        save_file(on_host, aside / (weight_name or USUAL_NAME), metadata)
