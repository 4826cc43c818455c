"""A step cache's config: what `enable_cache` takes, and the file that `omni tune-cache` writes."""

import copy
import dataclasses
import math
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from diffusers import SeaCacheConfig
from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, TypeAdapter, field_validator

from omni_models.cosmos3.foreign_hooks import refuse_foreign_hook
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.diffusion.step_caches.base import StepCache
from omni_pipelines.diffusion.step_caches.sea_cache import SeaCache
from omni_pipelines.diffusion.step_plans.step_plan import StepPlan
from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import is_path


@dataclasses.dataclass(frozen=True)
class FewerSteps:
    """No cache, but a lower default for `num_inference_steps`. Sometimes that is the better trade."""

    num_inference_steps: PositiveInt
    flow_shift: PositiveFloat | None = None


@dataclasses.dataclass(frozen=True)
class CacheDitConfig:
    cache_config: Any
    calibrator_config: Any = None


StepCacheConfig: TypeAlias = SeaCacheConfig | CacheDitConfig | FewerSteps | StepPlan


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    omni_cache: Literal[1, 2]  # Version 2 adds step plans, and a shift for fewer steps.
    method: Literal["seacache", "cache-dit", "steps", "plan"]
    settings: dict[str, Any] = {}
    calibrator: dict[str, Any] | None = None  # for cache-dit
    plan: dict[str, Any] | None = None  # all of a step plan but its settings
    measured: Any = None  # for people to read

    @field_validator("settings", "calibrator")
    @classmethod
    def _with_whole_numbers(cls, values: dict[str, Any] | None) -> dict[str, Any] | None:
        """Some programs write every number of a JSON file as 8.0."""
        if values is None:
            return None
        if huge := [name for name, x in values.items() if isinstance(x, int) and abs(x) >= 2**63]:
            raise ArgumentError("`{}` does not fit in 64 bits", huge[0])
        return {name: int(x) if _is_count(name, x) else x for name, x in values.items()}


def _is_count(name: str, value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and not name.endswith(("threshold", "exp", "ridge"))


def _load_cache_dit() -> Any:
    """Imports cache-dit and registers our transformer with it."""
    library = require("cache_dit", "cache-dit")
    import_module("omni_pipelines.diffusion.step_caches.dbcache")
    return library


def read_step_cache(config: Any, layers: float = math.inf, calibrator_config: Any = None) -> StepCacheConfig:
    """A checked, private copy of what `enable_cache` was given."""
    refuse_foreign_hook(config)
    if isinstance(config, str) and config == "seacache":
        config = SeaCacheConfig()
    elif is_path(config):
        if not (path := Path(config).expanduser()).is_file():
            raise FileNotFoundError(f"The step cache {str(config)!r} is neither 'seacache' nor a file.")
        config = _parsed(read_json_file(path), config)
    elif isinstance(config, dict):
        config = _parsed(config, "This dict")
    if type(config).__module__.startswith("cache_dit."):
        config = CacheDitConfig(config, calibrator_config)
    elif calibrator_config is not None:
        raise ArgumentError("`calibrator_config` goes with a cache_dit.DBCacheConfig.")
    if not isinstance(config, StepCacheConfig):
        kinds = "a SeaCacheConfig, a cache_dit.DBCacheConfig, 'seacache' or a file from `omni tune-cache`"
        raise TypeError(f"A step cache should be {kinds} (got {type(config).__name__}).")
    if isinstance(config, SeaCacheConfig) and config.raw_vision_callback is not None:
        raise ArgumentError("`raw_vision_callback` reads the arguments of diffusers' transformer. Leave it out.")
    if isinstance(config, CacheDitConfig):
        _check_cache_dit(config.cache_config, config.calibrator_config, layers)
        return CacheDitConfig(dataclasses.replace(config.cache_config), config.calibrator_config)
    return copy.deepcopy(config)


def _check_cache_dit(config: Any, calibrator: Any, layers: float = math.inf) -> None:
    _load_cache_dit()
    from omni_pipelines.diffusion.step_caches.dbcache_checks import check_configs

    check_configs(config, calibrator, layers)


def _parsed(content: Any, source: object) -> StepCacheConfig:
    try:
        return from_json(content)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{source} is no step-cache file of this version: {error}") from None


def from_json(content: Any) -> StepCacheConfig:
    file = _File.model_validate(content)
    if file.calibrator is not None and file.method != "cache-dit":
        raise ArgumentError("`calibrator` goes with the method cache-dit")
    if (file.plan is not None) != (file.method == "plan"):
        raise ArgumentError("`plan` goes with the method plan, which needs it")
    if file.plan is not None:
        return StepPlan.check(file.plan | {"settings": file.settings})
    if file.method == "seacache":
        return SeaCacheConfig(**file.settings)
    if file.method == "steps":
        unchecked = FewerSteps(**file.settings)
        return TypeAdapter(FewerSteps).validate_python(dataclasses.asdict(unchecked))
    library = _load_cache_dit()
    kinds = {kind.calibrator_type: kind for kind in library.CalibratorConfig.__subclasses__()}
    calibrator = None
    if file.calibrator is not None:
        calibrator_class = kinds[file.calibrator.get("calibrator_type", "taylorseer")]
        calibrator = calibrator_class(**file.calibrator)
    config = library.DBCacheConfig(**file.settings)
    _check_cache_dit(config, calibrator)
    return CacheDitConfig(config, calibrator)


def to_json(config: StepCacheConfig) -> dict[str, Any]:
    def plain(config: Any) -> dict[str, Any]:
        kept = {name: value for name, value in vars(config).items() if not isinstance(value, Enum | None)}
        return {name: np.asarray(value).tolist() for name, value in kept.items()}  # also converts NumPy scalars

    # Each is written in the oldest version that can hold it, because a batch resumes only with the same cache.
    if isinstance(config, StepPlan):
        plan = config.model_dump(mode="json")
        return {"omni_cache": 2, "method": "plan", "settings": plan.pop("settings"), "plan": plan}
    if isinstance(config, FewerSteps):
        return {"omni_cache": 2 if config.flow_shift else 1, "method": "steps", "settings": plain(config)}
    if not isinstance(config, CacheDitConfig):
        return {"omni_cache": 1, "method": "seacache", "settings": plain(config)}
    content = {"omni_cache": 1, "method": "cache-dit", "settings": plain(config.cache_config)}
    if config.calibrator_config:
        content["calibrator"] = plain(config.calibrator_config)
    return content


def active_step_cache(model: Cosmos3VFMTransformer, for_call: Any) -> StepCacheConfig | None:
    """The call's own step cache, or else the one enabled on the model by our `enable_cache` or by cache-dit's."""
    layers = model.spec.num_hidden_layers
    config = model.step_cache if for_call is None else for_call
    if getattr(model, "_is_cached", False):
        if config is not None:
            raise ValueError("Two step caches are on. Call cache_dit.disable_cache on the one enabled through it.")
        enabled = model._context_kwargs
        return read_step_cache(enabled["cache_config"], layers, enabled.get("calibrator_config"))
    if config is None or config is False:
        return None
    return read_step_cache(config, layers)


def default_settings(config: StepCacheConfig | None) -> dict[str, Any]:
    """The arguments that a call with this step cache takes if it leaves them out."""
    return to_json(config)["settings"] if isinstance(config, FewerSteps | StepPlan) else {}


def new_step_cache(model: Cosmos3VFMTransformer, config: StepCacheConfig | None) -> StepCache | None:
    if isinstance(config, CacheDitConfig):
        from omni_pipelines.diffusion.step_caches.dbcache import CacheDit

        return CacheDit(model, config.cache_config, config.calibrator_config)
    if isinstance(config, SeaCacheConfig):
        return SeaCache(model, config)
    return None
