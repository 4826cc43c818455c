"""What `guider` takes: one of diffusers' guiders, the record of one in a saved file, or a function."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from omni_pipelines.spec.arguments import parsed, real, shown, whole
from omni_pipelines.spec.errors import ArgumentError

# A saved file may be a stranger's, so only these names are ever looked up in diffusers.
GUIDER_CLASSES = (
    "ClassifierFreeGuidance",
    "AdaptiveProjectedGuidance",
    "AdaptiveProjectedMixGuidance",
    "ClassifierFreeZeroStarGuidance",
    "TangentialClassifierFreeGuidance",
    "MagnitudeAwareGuidance",
    "SkipLayerGuidance",
)
_LAYERS = "skip_layer_guidance_layers"
_NORM_DIM = "adaptive_projected_guidance_norm_dim"
_OPTIONAL = (_NORM_DIM, "adaptive_projected_guidance_momentum")
_FLAGS = ("enabled", "use_original_formulation")
_LAYER_STACKS = ("auto", "layers", "gen_layers")  # diffusers' names for the layers, and ours
_LATENT_DIMENSIONS = range(-5, 5)


@dataclass(frozen=True, eq=False)
class Guider:
    """A call's checked guider. Later changes to the user's object do not reach it."""

    given: Any  # a copy of that object, or None if the guider came as a record
    class_name: str | None = None  # None for a function
    settings: Mapping[str, Any] = field(default_factory=dict)  # the arguments of that class

    @property
    def record(self) -> dict[str, Any] | None:
        """The form in saved files. A function has none."""
        return None if self.class_name is None else {"_class_name": self.class_name, **self.settings}

    @property
    def skipped_layers(self) -> frozenset[int]:
        return frozenset(self.settings.get(_LAYERS, ()))


def read_guider(value: Any) -> Guider | None:
    """None and False both mean no guider."""
    if value is None or value is False:
        return None
    if isinstance(value, Guider):
        return value
    if isinstance(value, Mapping):
        settings = {name: setting for name, setting in value.items() if name != "_class_name"}
        return _checked(None, value.get("_class_name"), settings)
    if isinstance(value, type):
        raise ArgumentError("`guider` should be an instance, as in {}(guidance_scale=6).", value.__name__)
    if any(base.__name__ == "BaseGuidance" for base in type(value).__mro__):  # This folder does not import diffusers.
        kind = type(value)
        is_stock = kind.__module__.startswith("diffusers.")
        _require_supported(kind.__name__ if is_stock else f"{kind.__module__}.{kind.__name__}")
        return _checked(private_copy(value), kind.__name__, _current_settings(value))
    if not callable(value):
        raise ArgumentError("`guider` should be one of diffusers' guiders or a function (got {}).", shown(value))
    _require_three_arguments(value)
    return Guider(private_copy(value))


def private_copy(guider: Any) -> Any:
    """An object is copied with its state. A method or a `partial` is not, since it may hold a whole model."""
    if inspect.isroutine(guider) or isinstance(guider, partial):
        return guider
    return copy.deepcopy(guider)


def _require_supported(class_name: Any) -> None:
    if class_name not in GUIDER_CLASSES:
        raise ArgumentError(
            "`guider` cannot be {}. Use a function of (cond, uncond, step), or one of diffusers' {}.",
            shown(class_name),
            ", ".join(GUIDER_CLASSES),
        )


def _require_three_arguments(function: Any) -> None:
    try:
        inspect.signature(function).bind("cond", "uncond", "step")
    except (TypeError, ValueError):
        raise ArgumentError("A function as `guider` should take three arguments: (cond, uncond, step).") from None


def _current_settings(guider: Any) -> dict[str, Any]:
    """From its attributes, because its `config` misses `disable()` and assignments."""
    names = [name for name in inspect.signature(type(guider)).parameters if name not in (_LAYERS, "skip_layer_config")]
    attributes = vars(guider)
    settings = {name: attributes[f"_{name}" if f"_{name}" in attributes else name] for name in names}
    if "skip_layer_config" in attributes:
        settings[_LAYERS] = [layer for config in guider.skip_layer_config for layer in _whole_layers(config)]
    return settings


def _whole_layers(config: Any) -> list[Any]:
    skips_both_halves = config.skip_attention and config.skip_ff and not config.skip_attention_scores
    if not skips_both_halves or config.dropout != 1 or config.fqn not in _LAYER_STACKS:
        raise ArgumentError("`guider` can skip only whole layers. Give its LayerSkipConfig nothing but the indices.")
    return _listed(config.indices)


def _checked(given: Any, class_name: Any, settings: Mapping[str, Any]) -> Guider:
    _require_supported(class_name)
    plain = {name: parsed("guider", partial(_plain_setting, name), value) for name, value in settings.items()}
    zeroes_steps = class_name == "ClassifierFreeZeroStarGuidance" and plain.get("zero_init_steps", 1) > 0
    if zeroes_steps and plain.get("guidance_rescale", 0) > 0:
        raise ArgumentError(
            "`guider` would rescale a zero prediction to NaN. Set zero_init_steps or guidance_rescale to 0."
        )
    return Guider(given, class_name, plain)


def _plain_setting(name: str, value: Any) -> Any:
    """The value as JSON holds it."""
    try:
        if value is None and name in _OPTIONAL:
            return None
        if name in _FLAGS:
            return _flag(value)
        if name == _LAYERS:
            return sorted({whole(layer) for layer in _listed(value)})
        if name == _NORM_DIM:
            return _dimensions(value)
        return whole(value) if str(name).endswith(("_step", "_steps")) else real(value)
    except ValueError as error:
        raise ValueError(f"has the setting {shown(name)}, which {error} (got {shown(value)})") from None


def _flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("should be True or False")
    return bool(value)


def _dimensions(value: Any) -> list[int]:
    dimensions = [whole(dimension) for dimension in _listed(value)]
    are_distinct = len({dimension % 5 for dimension in dimensions}) == len(dimensions)
    if not (dimensions and are_distinct and all(dimension in _LATENT_DIMENSIONS for dimension in dimensions)):
        raise ValueError("should name dimensions of [batch, channels, frames, height, width]")
    return dimensions


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]
