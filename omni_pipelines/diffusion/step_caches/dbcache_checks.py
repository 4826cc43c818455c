"""Checks cache-dit's configs. It checks none itself: a wrong type fails mid-call, and a misspelt policy is another."""

import dataclasses
import math
import numbers
from typing import Any

import cache_dit
import numpy as np

from omni_pipelines.spec.errors import ArgumentError

_CHOICES = {
    "steps_computation_policy": ("dynamic", "static"),
    "force_refresh_step_policy": ("once", "repeat"),
    "calibrator_cache_type": ("residual", "hidden_states"),
}
_LEAST_WHOLE = {
    **dict.fromkeys(("Fn_compute_blocks", "warmup_interval", "num_inference_steps", "force_refresh_step_hint"), 1),
    **dict.fromkeys(("Bn_compute_blocks", "max_warmup_steps", "taylorseer_order", "dmd_history", "dmd_rank"), 0),
    **dict.fromkeys(("max_cached_steps", "max_continuous_cached_steps"), -1),
}
# cache-dit builds a list of this length, or keeps so many tensors. A saved file must not be able to ask for more.
_MOST_WHOLE = {"max_warmup_steps": 100_000, "taylorseer_order": 16, "dmd_history": 64}
_REALS = ("residual_diff_threshold", "max_accumulated_residual_diff_threshold", "dmd_ridge")


def check_configs(config: Any, calibrator: Any, layers: float) -> None:
    if getattr(config, "cache_type", None) != cache_dit.CacheType.DBCache:
        raise ValueError(f"Of cache-dit's methods, DBCacheConfig is supported (got {type(config).__name__}).")
    # The base class is refused too, because it could not be rebuilt from the settings that we save.
    if calibrator is not None and not isinstance(calibrator, tuple(cache_dit.CalibratorConfig.__subclasses__())):
        raise TypeError(
            f"`calibrator_config` should be, say, cache_dit.TaylorSeerCalibratorConfig() (got {calibrator!r})."
        )
    configs: list[Any] = [config] if calibrator is None else [config, calibrator]
    for checked in configs:
        for field in dataclasses.fields(checked):
            _check_field(field.name, getattr(checked, field.name), field.default)
    if config.Fn_compute_blocks + config.Bn_compute_blocks >= layers:
        raise ArgumentError(
            "`Fn_compute_blocks` together with `Bn_compute_blocks` should be less than the model's {} layers "
            "(got {} and {}).",
            layers,
            config.Fn_compute_blocks,
            config.Bn_compute_blocks,
        )


def _check_field(name: str, value: Any, default: Any) -> None:
    if value is None and default is None:
        return
    is_truth = isinstance(value, bool | np.bool_)
    if name in _CHOICES:
        is_valid, wanted = value in _CHOICES[name], " or ".join(map(repr, _CHOICES[name]))
    elif name in _LEAST_WHOLE:
        is_valid = isinstance(value, numbers.Integral) and not is_truth and int(value) >= _LEAST_WHOLE[name]
        wanted = f"a whole number of at least {_LEAST_WHOLE[name]}"
        if is_valid and int(value) > _MOST_WHOLE.get(name, math.inf):
            is_valid, wanted = False, f"at most {_MOST_WHOLE[name]:,}"
    elif name in _REALS:
        is_valid = hasattr(value, "__float__") and not is_truth and not math.isnan(value)
        wanted = "a number"
    elif name == "steps_computation_mask":
        is_valid = isinstance(value, list | tuple | np.ndarray) and all(full in (0, 1) for full in value)
        wanted = "a list of 0 and 1"
    elif name == "calibrator_kwargs":
        most = _MOST_WHOLE["dmd_history"]
        is_valid = isinstance(value, dict) and not any(isinstance(x, int | float) and x > most for x in value.values())
        wanted = f"a dict without a number above {most}"
    elif isinstance(default, bool) or name == "enable_separate_cfg":
        is_valid, wanted = is_truth, "True or False"
    else:
        return
    if not is_valid:
        kind = TypeError if isinstance(value, str) and name not in _CHOICES else ValueError
        raise kind(f"`{name}` should be {wanted} (got {value!r}).")
