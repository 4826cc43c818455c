"""Reads the adapters that diffusers, peft, ComfyUI, kohya, LyCORIS and cosmos-framework write, all as plain LoRA."""

import math
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

_PREFIX = r"transformer\.|diffusion_model\.|(?P<framework>net\.)|lora_unet_|lora_transformer_|lycoris_"
_ROLE = r"lora_A|lora_B|lora_down|lora_up|lora\.down|lora\.up|alpha|lokr_w[12](?:_[ab])?"
_KEY = re.compile(rf"(?:base_model\.model\.)?(?:{_PREFIX})?(?P<target>.+?)\.(?P<role>{_ROLE})(?:\.\w+)*")
_ROLES = {"lora_down": "lora_A", "lora_up": "lora_B", "lora.down": "lora_A", "lora.up": "lora_B"}
_OTHER_KINDS = {  # by a part of a key
    "hada_w1_a": "LoHa",
    "dora_scale": "DoRA",
    "lora_magnitude_vector": "DoRA",
    "lokr_t2": "Tucker LoKr",
    "lora_mid": "Tucker LoCon",
    "diff": "whole-weight difference",
    "diff_b": "bias difference",
}
_OTHER_OPTIONS = ("use_dora", "lora_bias", "modules_to_save")
_FRAMEWORK_NAMES = {  # the end of a published name, and of cosmos-framework's
    "add_q_proj": "q_proj_moe_gen",
    "add_k_proj": "k_proj_moe_gen",
    "add_v_proj": "v_proj_moe_gen",
    "to_add_out": "o_proj_moe_gen",
    "to_q": "q_proj",
    "to_k": "k_proj",
    "to_v": "v_proj",
    "to_out": "o_proj",
    "proj_in": "vae2llm",
    "proj_out": "llm2vae",
    "audio_proj_in": "sound2llm",
    "audio_proj_out": "llm2sound",
    "linear_1": "mlp.0",
    "linear_2": "mlp.2",
    "lm_head": "language_model.lm_head",
}


class Update(NamedTuple):
    """A layer's weight changes by alpha / rank * up @ down."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    alpha: float


def read_updates(
    tensors: Mapping[str, Tensor], config: Mapping[str, Any], layers: Mapping[str, str]
) -> dict[str, Update]:
    """Each layer's update, by its published name. A tensor that would be left over is an error.

    Args:
        config: The adapter's `LoraConfig` as a dict, if it came with one.
        layers: Our name of each linear layer, by its published name.
    """
    _require_supported(tensors, config)
    spellings = _spellings(layers)
    parts_by_layer: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None or match["target"] not in spellings or key.endswith(".bias"):
            raise ValueError(f"The adapter's {key!r} matches no weight of this model. Is it a LoRA for Cosmos3?")
        if not tensor.float().isfinite().all():
            raise ValueError(f"The adapter's {key!r} has NaN or infinite values.")
        parts = parts_by_layer.setdefault(spellings[match["target"]], {})
        role = _ROLES.get(match["role"], match["role"])
        if role in parts:
            raise ValueError(f"The adapter's {key!r} is there twice. Does the file hold several adapters?")
        parts[role] = tensor
    if not parts_by_layer:
        raise ValueError("The adapter has no weights.")

    alpha_per_rank = _alpha_per_rank(tensors, config)
    if alpha_per_rank != 1:
        warnings.warn(
            "cosmos-framework saves no alpha with an adapter, so it is taken as twice the rank, as in its recipe. "
            "If the run had another `lora_alpha`, weight the adapter to match.",
            stacklevel=2,
        )
    return {layer: _update(layer, parts, config, alpha_per_rank) for layer, parts in parts_by_layer.items()}


def with_config_applied(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Tensors that give the same updates without the config. Its alphas are multiplied into one factor of each."""
    config = {key.removeprefix("transformer."): value for key, value in config.items()}
    _require_supported(tensors, config)
    keys_by_layer: dict[str, dict[str, str]] = {}
    for key in tensors:
        if match := _KEY.fullmatch(key):
            keys_by_layer.setdefault(match["target"], {})[_ROLES.get(match["role"], match["role"])] = key

    scaled = dict(tensors)
    for layer, keys in keys_by_layer.items():
        parts = {role: tensors[key] for role, key in keys.items()}
        stated = _update(layer, parts, config, _alpha_per_rank(keys.values(), config))
        bare = _update(layer, parts, {}, _alpha_per_rank(keys.values(), {}))
        if stated.alpha != bare.alpha:
            key = next(keys[role] for role in ("lora_B", "lokr_w1", "lokr_w1_a") if role in keys)
            scaled[key] = tensors[key].float() * (stated.alpha / bare.alpha)
    return scaled


def _alpha_per_rank(keys: Iterable[str], config: Mapping[str, Any]) -> int:
    """For a layer whose alpha is not stated."""
    matches = filter(None, map(_KEY.fullmatch, keys))
    is_from_framework = any(match["framework"] or match["target"].startswith("language_model.") for match in matches)
    return 2 if is_from_framework and "lora_alpha" not in config else 1


def _update(layer: str, parts: Mapping[str, Tensor], config: Mapping[str, Any], alpha_per_rank: int) -> Update:
    is_lokr = any(role.startswith("lokr") for role in parts)
    return _lokr(layer, parts, config) if is_lokr else _lora(layer, parts, config, alpha_per_rank)


def _require_supported(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
    if unsupported := [key for key in _OTHER_OPTIONS if config.get(key)]:
        raise ValueError(f"Only plain LoRA and LoKr are supported, and this adapter has `{unsupported[0]}`.")
    parts = {part for key in tensors for part in key.split(".")}
    if found := sorted(parts & _OTHER_KINDS.keys()):
        kind = _OTHER_KINDS[found[0]]
        raise ValueError(f"Only plain LoRA and LoKr are supported, and this is a {kind} adapter (it has {found[0]}).")


def _spellings(layers: Mapping[str, str]) -> dict[str, str]:
    """The published name for each way to write a layer's name. kohya's underscores cannot be turned back into dots."""
    spellings: dict[str, str] = {}
    for published, ours in layers.items():
        parent, dot, last = published.rpartition(".")
        framework = parent + dot + _FRAMEWORK_NAMES.get(last, last)
        if published.startswith("layers."):
            framework = f"language_model.model.{framework}"
        spellings |= dict.fromkeys((published, published.replace(".", "_"), framework, ours), published)
    return spellings


def _lora(layer: str, parts: Mapping[str, Tensor], config: Mapping[str, Any], alpha_per_rank: int) -> Update:
    if not {"lora_A", "lora_B"} <= parts.keys() or parts["lora_A"].ndim != 2:
        raise ValueError(f"The adapter's {layer} has the parts {_shapes(parts)}, which do not fit this model.")
    rank = len(parts["lora_A"])
    config = {"lora_alpha": alpha_per_rank * rank, **config}
    alpha = float(parts["alpha"]) if "alpha" in parts else _configured(config, "lora_alpha", "alpha_pattern", layer)
    if config.get("use_rslora"):  # It divides by the root of the rank.
        alpha *= math.sqrt(rank)
    return Update(parts["lora_A"], parts["lora_B"], alpha)


def _lokr(layer: str, parts: Mapping[str, Tensor], config: Mapping[str, Any]) -> Update:
    """kron(a1 @ b1, a2 @ b2) equals kron(a1, a2) @ kron(b1, b2). A factor that is not split has the identity for b."""
    ups, downs, used = [], [], {"alpha"}
    split_rank = None
    for factor in ("lokr_w1", "lokr_w2"):
        roles = [factor] if factor in parts else [f"{factor}_a", f"{factor}_b"]
        if not all(role in parts and parts[role].ndim == 2 for role in roles):
            break
        used.update(roles)
        up, *rest = (parts[role].float() for role in roles)
        ups.append(up.contiguous())
        downs.append(rest[0].contiguous() if rest else torch.eye(up.shape[1], device=up.device))
        split_rank = len(rest[0]) if rest else split_rank
    if len(ups) < 2 or not parts.keys() <= used:
        raise ValueError(f"The LoKr adapter's {layer} has the parts {_shapes(parts)}, which do not fit together.")

    scale = 1.0  # LyCORIS ignores alpha unless a factor is split, but peft never does.
    if config.get("peft_type") == "LOKR":
        scale = _configured(config, "alpha", "alpha_pattern", layer) / _configured(config, "r", "rank_pattern", layer)
    elif split_rank and "alpha" in parts:
        scale = float(parts["alpha"]) / split_rank
    down = torch.kron(*downs)
    return Update(down, torch.kron(*ups), scale * len(down))


def _configured(config: Mapping[str, Any], key: str, patterns_key: str, layer: str) -> float:
    for pattern, value in (config.get(patterns_key) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", layer):
            return value
    if key not in config:
        raise ValueError(f"The adapter's config has no `{key}`.")
    return config[key]


def _shapes(parts: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {role: tuple(tensor.shape) for role, tensor in parts.items()}
