"""The LoRA adapters that a model has loaded: choosing some for one call, and fusing them safely."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

from torch import nn

M = TypeVar("M", bound=nn.Module)


def adapter_names(model: nn.Module) -> list[str]:
    return list(getattr(model, "peft_config", {}))


def require_loaded(model: nn.Module, names: Sequence[str]) -> None:
    loaded = adapter_names(model)
    if unknown := set(names) - set(loaded):
        raise ValueError(f"There is no adapter {min(unknown)!r}. The loaded ones are {loaded}.")


def lora_layers(module: nn.Module) -> list[Any]:
    """peft's wrappers. They are recognised by their parts, so that peft need not be installed."""
    return [layer for layer in module.modules() if _is_lora_layer(layer)]


def _is_lora_layer(module: nn.Module) -> bool:
    return "lora_A" in module._modules


def has_fused_adapters(model: nn.Module) -> bool:
    return any(layer.merged_adapters for layer in lora_layers(model))


def with_adapters(module: M, weights: Mapping[str, float]) -> M:
    """A view of the module in which these adapters, and only these, are active.

    The view shares every tensor with the module, which stays as it is. So calls with other adapters can run meanwhile.
    """
    if _is_lora_layer(module):
        layer: Any = _shallow_copy(module)
        layer.scaling = dict(layer.scaling)
        layer._active_adapter = list(weights)
        layer._disable_adapters = False
        for name, weight in weights.items():
            layer.set_scale(name, weight)
        return layer
    view = _shallow_copy(module)
    view._modules = {
        name: None if child is None else with_adapters(child, weights) for name, child in module._modules.items()
    }
    return view


def _shallow_copy(module: M) -> M:
    """A hook that was removed leaves `forward` on the instance, where it would still lead to the original module."""
    view = copy.copy(module)
    forward = vars(module).get("forward")
    if isinstance(forward, MethodType) and forward.__self__ is module:
        vars(view)["forward"] = MethodType(forward.__func__, view)
    return view


def require_fusable(model: nn.Module, scale: float, names: Sequence[str] | None) -> None:
    """Tries every layer's sum before any is kept, since a fused weight cannot be restored exactly."""
    require_loaded(model, names or ())
    for layer in lora_layers(model):
        weight = layer.base_layer.weight
        if weight.is_meta or type(weight) is not nn.Parameter or weight.dtype.itemsize == 1:
            raise ValueError("An adapter cannot be fused into quantized or streamed weights. It works unfused.")
        for name in names or layer.active_adapters:
            if name in layer.lora_A and name not in layer.merged_adapters:
                weight = weight + scale * layer.get_delta_weight(name).to(weight.dtype)
                if not weight.isfinite().all():
                    raise ValueError(f"Fusing the adapter {name!r} would give NaN or infinite weights.")


@contextmanager
def merges_undone_on_error(model: nn.Module) -> Iterator[None]:
    """If fusing or unfusing fails midway, for lack of memory say, the layers that are done are changed back."""
    before = {layer: list(layer.merged_adapters) for layer in lora_layers(model)}
    try:
        yield
    except BaseException:
        for layer, names in before.items():
            if layer.merged_adapters == names:
                continue
            if layer.merged_adapters:
                layer.unmerge()
            if names:
                layer.merge(adapter_names=names)
        raise
