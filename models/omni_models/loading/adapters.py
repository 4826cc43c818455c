"""The LoRA adapters that a model has loaded: choosing some for one call, and fusing them safely."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

if TYPE_CHECKING:
    from peft.tuners.lora import LoraLayer

M = TypeVar("M", bound=nn.Module)
_DOT = "\N{ONE DOT LEADER}"


def peft_name(name: str) -> str:
    """An adapter's name becomes that of a module, which cannot have a dot in it."""
    return name.replace(".", _DOT)


def _given_name(stored: str) -> str:
    return stored.replace(_DOT, ".")


def adapter_names(model: nn.Module) -> list[str]:
    return [_given_name(name) for name in getattr(model, "peft_config", {})]


def require_new_name(model: nn.Module, name: str) -> None:
    if not isinstance(name, str) or not name or hasattr(nn.ModuleDict(), name):
        raise ValueError(f"`adapter_name` cannot be {name!r}. It should be text that torch does not use itself.")
    if name in adapter_names(model):
        raise ValueError(f"There is an adapter named {name!r} already.")


def require_loaded(model: nn.Module, names: Sequence[str]) -> None:
    loaded = adapter_names(model)
    if unknown := set(names) - set(loaded):
        raise ValueError(f"There is no adapter {min(unknown)!r}. The loaded ones are {loaded}.")


def require_choosable(model: nn.Module, names: Sequence[str]) -> None:
    require_loaded(model, names)
    if fused_weights(model):
        raise ValueError("A fused adapter cannot change. Call `unfuse_lora` first.")


def require_whole(model: nn.Module) -> None:
    """peft skips every other adapter in a layer that has a fused one, so only a part of such an adapter would apply."""
    for layer in _layers_if_adapted(model):
        skipped = _unfused(layer)
        if skipped and layer.merged_adapters:
            name = _given_name(skipped[0])
            raise ValueError(f"The adapter {name!r} shares layers with a fused one. Fuse both, or neither.")


def lora_layers(module: nn.Module) -> list["LoraLayer"]:
    return [layer for layer in module.modules() if is_lora(layer)]


def _layers_if_adapted(model: nn.Module) -> list["LoraLayer"]:
    """It spares a model without adapters the walk over its modules."""
    return lora_layers(model) if adapter_names(model) else []


def is_lora(module: nn.Module) -> bool:
    """peft's wrappers are recognised by their parts, so that peft need not be installed."""
    return "lora_A" in module._modules


def active_names(model: nn.Module) -> list[str]:
    """As in diffusers, they stay listed while `disable_lora` holds."""
    stored = (name for layer in _layers_if_adapted(model) for name in layer.active_adapters)
    return [_given_name(name) for name in dict.fromkeys(stored)]


def active_weights(model: nn.Module) -> dict[str, float | None]:
    """The weight of each active adapter. It is None if the layers differ in it."""
    return _weights(model, lambda layer: () if layer.disable_adapters else layer.active_adapters)


def loaded_weights(model: nn.Module) -> dict[str, float | None]:
    return _weights(model, lambda layer: list(layer.lora_A))


def fused_weights(model: nn.Module) -> dict[str, float | None]:
    return _weights(model, lambda layer: layer.merged_adapters)


def _weights(model: nn.Module, names_in: Callable[["LoraLayer"], Sequence[str]]) -> dict[str, float | None]:
    found: dict[str, set[float]] = {}
    for layer in _layers_if_adapted(model):
        for name in names_in(layer):
            if name in layer.lora_A and layer.lora_alpha[name]:
                divisor = math.sqrt(layer.r[name]) if layer.use_rslora.get(name) else layer.r[name]
                weight = layer.scaling[name] * divisor / layer.lora_alpha[name]
                found.setdefault(_given_name(name), set()).add(round(weight, 9))
    return {name: weights.pop() if len(weights) == 1 else None for name, weights in found.items()}


def move_adapters(model: nn.Module, names: Sequence[str], device: torch.device) -> None:
    require_loaded(model, names)
    for layer in lora_layers(model):
        for name in layer.lora_A.keys() & set(map(peft_name, names)):
            layer.lora_A[name].to(device)
            layer.lora_B[name].to(device)


def with_adapters(module: M, weights: Mapping[str, float]) -> M:
    """A view of the module in which these adapters, and only these, are active.

    The view shares every tensor with the module, which stays as it is. So calls with other adapters can run meanwhile.
    """
    if is_lora(module):
        layer: Any = _shallow_copy(module)
        layer.scaling = dict(layer.scaling)
        layer._active_adapter = [peft_name(name) for name in weights]
        layer._disable_adapters = False
        for name, weight in weights.items():
            layer.set_scale(peft_name(name), weight)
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
    if scale != 1 and (fused := set(names or active_names(model)) & fused_weights(model).keys()):
        raise ValueError(f"The adapter {min(fused)!r} is fused already. To fuse it at another scale, unfuse it first.")
    for layer in lora_layers(model):
        weight = layer.base_layer.weight
        if weight.is_meta or type(weight) is not nn.Parameter or weight.dtype.itemsize == 1:
            raise ValueError("An adapter cannot be fused into quantized or streamed weights. It works unfused.")
        for name in _unfused(layer, names):
            weight = weight + scale * layer.get_delta_weight(name).to(weight.dtype)
            if not weight.isfinite().all():
                raise ValueError(f"Fusing the adapter {name!r} would give NaN or infinite weights.")


def require_unfusable(model: nn.Module) -> None:
    if any(layer.merged_adapters and layer.base_layer.weight.is_meta for layer in lora_layers(model)):
        raise ValueError("An adapter cannot be unfused from weights that are streamed now. Load the model again.")


def fuse(model: nn.Module, scale: float, names: Sequence[str] | None) -> None:
    """diffusers would also rescale an adapter that is fused already, after which it could not be taken out again."""
    for layer in lora_layers(model):
        for name in _unfused(layer, names):
            layer.scaling[name] *= scale
            layer.merge(safe_merge=True, adapter_names=[name])


def _unfused(layer: "LoraLayer", names: Sequence[str] | None = None) -> list[str]:
    """Those of these adapters, or else of the active ones, that the layer has and has not fused."""
    stored = dict.fromkeys(map(peft_name, names or layer.active_adapters))
    return [name for name in stored if name in layer.lora_A and name not in layer.merged_adapters]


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
