"""Reads a LoRA under the published module names, and adds it to a model through peft."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni_models.loading.adapters import adapter_names
from omni_models.loading.files import CheckpointError, locate, read_json

_KEY = re.compile(
    r"(?:base_model\.model\.|transformer\.|diffusion_model\.)?"
    r"(?P<target>.+?)\.(?P<role>lora_A|lora_B|lora_down|lora_up|alpha)(?:\.\w+)*"
)
_ROLES = {"lora_down": "lora_A", "lora_up": "lora_B"}
_UNSUPPORTED = ("use_dora", "lora_bias", "modules_to_save")


def read_adapter(
    source: str | os.PathLike[str], weight_name: str | None, hub_options: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors, and the `LoraConfig` from diffusers' metadata or from peft's file."""
    path = _find_file(source, weight_name, hub_options)
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            config = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    except (SafetensorError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged or no .safetensors file; pickles are not read: {error}") from None
    if not config and path.stem == "adapter_model":
        config = read_json(path.with_name("adapter_config.json"))
    return tensors, {key.removeprefix("transformer."): value for key, value in config.items()}


def _find_file(source: str | os.PathLike[str], weight_name: str | None, hub_options: Mapping[str, Any]) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.suffix == ".safetensors":
        raise FileNotFoundError(f"There is no file {path}.")
    folder = locate(source, [weight_name or "*.safetensors", "adapter_config.json"], **hub_options)
    files = [folder / weight_name] if weight_name else sorted(folder.glob("*.safetensors"))
    if len(files) != 1 or not files[0].is_file():
        raise CheckpointError(f"{folder} should hold one .safetensors file, or `weight_name` should name one.")
    return files[0]


def add_adapter(model: Any, name: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    """`config` is the adapter's `LoraConfig` as a dict, if it came with one."""
    if name in adapter_names(model):
        raise ValueError(f"There is an adapter named {name!r} already.")
    if unsupported := [key for key in _UNSUPPORTED if config.get(key)]:
        raise ValueError(f"Only plain LoRA is supported, and this adapter has `{unsupported[0]}`.")
    our_names = _linear_names(model)
    parts_by_target = _group_by_target(tensors, our_names)

    ranks, alphas = {}, {}
    for target, parts in parts_by_target.items():
        pattern = f"^{re.escape(our_names[target])}"
        ranks[pattern] = rank = _checked_rank(target, parts, model.get_submodule(our_names[target]))
        alphas[pattern] = float(parts["alpha"]) if "alpha" in parts else _configured_alpha(config, target, rank)
    settings = peft.LoraConfig(
        target_modules="|".join(re.escape(our_names[target]) for target in parts_by_target),
        rank_pattern=ranks,
        alpha_pattern=alphas,
        use_rslora=bool(config.get("use_rslora")),
    )
    peft.inject_adapter_in_model(settings, model, name, low_cpu_mem_usage=True)
    model._hf_peft_config_loaded = True  # diffusers' loader sets this, and the methods that we inherit check it.

    for target, parts in parts_by_target.items():
        layer = model.get_submodule(our_names[target])
        dtype = torch.float32 if target.startswith("time_embedder") else model.dtype
        for role in ("lora_A", "lora_B"):
            weight = parts[role].to(model.device, dtype, copy=True)
            getattr(layer, role)[name].weight = nn.Parameter(weight, requires_grad=False)
    model.eval()


def _linear_names(model: Any) -> dict[str, str]:
    """Our name of each linear layer, by its published name."""
    names = [
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".lora_" not in name
    ]
    return {model._keys.published(name): name for name in names}


def _group_by_target(tensors: Mapping[str, Tensor], targets: Mapping[str, str]) -> dict[str, dict[str, Tensor]]:
    grouped: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None or match["target"] not in targets or key.endswith(".bias"):
            raise ValueError(f"The adapter's {key!r} matches no weight of this model. Is it a LoRA for Cosmos3?")
        role = _ROLES.get(match["role"], match["role"])
        grouped.setdefault(match["target"], {})[role] = tensor
    if not grouped:
        raise ValueError("The adapter has no weights.")
    return grouped


def _checked_rank(target: str, parts: Mapping[str, Tensor], linear: Any) -> int:
    rank = len(parts.get("lora_A", ()))
    shapes = [tuple(parts[role].shape) if role in parts else None for role in ("lora_A", "lora_B")]
    if shapes != [(rank, linear.in_features), (linear.out_features, rank)]:
        raise ValueError(f"The adapter's {target} has the shapes {shapes}, which do not fit this model.")
    return rank


def _configured_alpha(config: Mapping[str, Any], target: str, rank: int) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", target):
            return alpha
    return config.get("lora_alpha", rank)
