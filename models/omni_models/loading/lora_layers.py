"""Adds an adapter to a model through peft, and takes it out again. Files use the published names, and peft ours."""

import copy
import hashlib
import re
import warnings
from collections.abc import Mapping
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from omni_models.loading.adapters import peft_name
from omni_models.loading.lora_formats import Update, read_updates


def add_adapter(model: Any, name: str, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> str:
    """Returns a digest of the adapter. `config` is its `LoraConfig` as a dict, if it came with one."""
    our_names = linear_names(model)
    config = {key.removeprefix("transformer."): value for key, value in config.items()}
    updates = read_updates(tensors, config, our_names)
    for target, update in updates.items():
        _require_fit(target, update, model.get_submodule(our_names[target]))

    patterns = {target: re.escape(our_names[target]) for target in updates}
    settings = peft.LoraConfig(
        target_modules="|".join(patterns.values()),
        rank_pattern={f"^{patterns[target]}": len(update.down) for target, update in updates.items()},
        alpha_pattern={f"^{patterns[target]}": update.alpha for target, update in updates.items()},
    )
    # peft's `low_cpu_mem_usage` would patch `nn.Module` for all threads, and so empty a model that another one builds.
    with warnings.catch_warnings(), torch.device("meta"):
        warnings.filterwarnings("ignore", "Already found a `peft_config`")  # peft says so of every second adapter.
        peft.inject_adapter_in_model(settings, model, peft_name(name))
    model._hf_peft_config_loaded = True  # diffusers' loader sets this, and the methods that we inherit check it.

    for target, update in updates.items():
        layer = model.get_submodule(our_names[target])
        dtype = torch.float32 if target.startswith("time_embedder") else model.dtype
        for linears, weight in ((layer.lora_A, update.down), (layer.lora_B, update.up)):
            own_copy = weight.to(model.device, dtype, copy=True)
            linears[peft_name(name)].weight = nn.Parameter(own_copy, requires_grad=False)
    model.eval()
    return _digest(updates)


def adapter_state(model: Any, name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the `LoraConfig` of a file that diffusers' own transformer loads too."""
    name = peft_name(name)
    tensors, ranks, alphas = {}, {}, {}
    for target, ours in linear_names(model).items():
        layer = model.get_submodule(ours)
        if name in getattr(layer, "lora_A", ()):
            tensors[f"{target}.lora_A.weight"] = layer.lora_A[name].weight
            tensors[f"{target}.lora_B.weight"] = layer.lora_B[name].weight
            ranks[target], alphas[target] = layer.r[name], layer.lora_alpha[name]
    first = next(iter(ranks))
    return tensors, {
        "target_modules": list(ranks),
        "r": ranks[first],
        "lora_alpha": alphas[first],
        "rank_pattern": {target: rank for target, rank in ranks.items() if rank != ranks[first]},
        "alpha_pattern": {target: alpha for target, alpha in alphas.items() if alpha != alphas[first]},
        "use_rslora": model.peft_config[name].use_rslora,
    }


def with_our_names(model: Any, config: peft.LoraConfig) -> peft.LoraConfig:
    """A copy of a `LoraConfig` whose patterns, which may be written for the published names, match our modules."""
    if not isinstance(config, peft.LoraConfig) or config.use_dora:
        raise ValueError(f"`adapter_config` should be a peft.LoraConfig without DoRA (got {type(config).__name__}).")
    if config.target_modules in (None, "all-linear"):
        return config
    names = linear_names(model)
    targets = {theirs: ours for theirs, ours in names.items() if check_target_module_exists(config, theirs)}
    if not targets:  # It may be written for our own names. If not, peft says that nothing matches.
        return config

    def translated(values: Mapping[str, Any]) -> dict[str, Any]:
        keys = {ours: get_pattern_key(values.keys(), theirs) for theirs, ours in targets.items()}
        return {f"^{re.escape(ours)}": values[key] for ours, key in keys.items() if key in values}

    own = copy.copy(config)
    own.target_modules = "|".join(map(re.escape, targets.values()))
    own.exclude_modules = own.layers_to_transform = own.layers_pattern = None
    own.rank_pattern = translated(config.rank_pattern)
    own.alpha_pattern = translated(config.alpha_pattern)
    return own


def linear_names(model: Any) -> dict[str, str]:
    """Our name of each linear layer, by its published name."""
    names = [
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and ".lora_" not in name
    ]
    return {model._keys.published(name): name for name in names}


def _require_fit(target: str, update: Update, linear: nn.Linear) -> None:
    rank = len(update.down)
    shapes = [tuple(update.down.shape), tuple(update.up.shape)]
    if shapes != [(rank, linear.in_features), (linear.out_features, rank)] or not rank:
        raise ValueError(f"The adapter's {target} has the shapes {shapes}, which do not fit this model.")


def _digest(updates: Mapping[str, Update]) -> str:
    digest = hashlib.sha256()
    for target, update in sorted(updates.items()):
        digest.update(f"{target} {float(update.alpha)}".encode())
        for weight in (update.down, update.up):
            digest.update(weight.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]
