"""LoRA adapters under the published module names, through peft. This module needs the `peft` package."""

import re
from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import Tensor, nn

from omni_models.cosmos3.keys import published_key

_KEY = re.compile(
    r"(?:base_model\.model\.|transformer\.|diffusion_model\.)?(.+?)\.(lora_A|lora_B|lora_down|lora_up|alpha)(?:\.\w+)*"
)
_ROLES = {"lora_down": "lora_A", "lora_up": "lora_B"}


def add_adapter(model: Any, name: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    """`config` is the adapter's `LoraConfig` as a dict, if it came with one. A fault leaves the model as it was."""
    if name in getattr(model, "peft_config", {}):
        raise ValueError(f"There is an adapter named {name!r} already.")
    if unsupported := [key for key in ("use_dora", "lora_bias", "modules_to_save") if config.get(key)]:
        raise ValueError(f"Only plain LoRA is supported, and this adapter has `{unsupported[0]}`.")
    modules = ((key.removesuffix(".base_layer"), x) for key, x in model.named_modules() if ".lora_" not in key)
    linears = {key: linear for key, linear in modules if isinstance(linear, nn.Linear)}
    ours = {published_key(f"{key}.weight").removesuffix(".weight"): key for key in linears}
    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)) or match[1] not in ours or key.endswith(".bias"):
            raise ValueError(f"The adapter's {key!r} matches no weight of this model. Is it a LoRA for Cosmos3?")
        parts.setdefault(match[1], {})[_ROLES.get(match[2], match[2])] = tensor
    if not parts:
        raise ValueError("The adapter has no weights.")

    ranks, alphas = {}, {}
    for target, part in parts.items():
        linear, rank = linears[ours[target]], len(part.get("lora_A", ()))
        shapes = [tuple(part[role].shape) if role in part else None for role in ("lora_A", "lora_B")]
        if shapes != [(rank, linear.in_features), (linear.out_features, rank)]:
            raise ValueError(f"The adapter's {target} has the shapes {shapes}, which do not fit this model.")
        pattern = f"^{re.escape(ours[target])}"
        ranks[pattern] = rank
        alphas[pattern] = float(part["alpha"]) if "alpha" in part else _alpha(config, target, rank)
    patterns = {"rank_pattern": ranks, "alpha_pattern": alphas, "use_rslora": bool(config.get("use_rslora"))}
    settings = peft.LoraConfig(target_modules="|".join(re.escape(ours[target]) for target in parts), **patterns)
    peft.inject_adapter_in_model(settings, model, name, low_cpu_mem_usage=True)
    model._hf_peft_config_loaded = True  # as diffusers' own loader marks it, for the methods that we inherit
    for target, part in parts.items():
        dtype = torch.float32 if target.startswith("time_embedder") else model.dtype
        for role in ("lora_A", "lora_B"):
            holder = getattr(model.get_submodule(ours[target]), role)[name]
            holder.weight = nn.Parameter(part[role].to(model.device, dtype, copy=True), requires_grad=False)
    model.eval()


def _alpha(config: Mapping[str, Any], target: str, rank: int) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", target):
            return alpha
    return config.get("lora_alpha", rank)
