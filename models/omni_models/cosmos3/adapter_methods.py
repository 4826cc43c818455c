"""diffusers' methods that change a model's weights or adapters, under the published names of the layers."""

import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from itertools import count
from typing import Any

import torch
from diffusers import ModelMixin
from diffusers.loaders import PeftAdapterMixin

from omni_models.layers.sublayer import Sublayer
from omni_models.loading import adapters
from omni_models.loading.adapters import adapter_names, lora_layers, peft_name, require_loaded
from omni_models.loading.keys import KeyMap
from omni_models.loading.lora_files import AdapterSource, read_adapter, write_adapter
from omni_models.runtime.memory import is_offloaded
from omni_models.runtime.rollback import deferred_interrupts, restored_on_error
from omni_models.runtime.weights_lock import WeightsLock

Weight = float | Mapping[str, float] | None  # A dict gives a weight to the layers whose names hold each key.


class AdaptableWeights(ModelMixin, PeftAdapterMixin):
    """Each method waits for the running calls to end, and then takes effect wholly or not at all."""

    _keys: KeyMap

    def __init__(self) -> None:
        super().__init__()
        self.weights_lock = WeightsLock()  # Every call holds it while it runs.
        self.adapter_origins: dict[str, dict[str, str]] = {}  # by name: the file that each came from, and a digest
        self.baked_adapters: list[dict[str, Any]] = []  # those that were unloaded while fused

    def release_graphs(self) -> None:
        raise NotImplementedError

    @wraps(ModelMixin.load_state_dict)
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        with self.weights_lock.changing():  # This is the exception: its writes into the tensors cannot be undone.
            absent = (name for name, weight in self.named_parameters() if weight.is_meta and name in state_dict)
            if not assign and (name := next(absent, None)):  # torch would skip these weights, and load the others.
                raise ValueError(
                    f"{name} is not in memory, so it cannot be overwritten. Load the model without `low_memory`, "
                    'device_map="auto", `shard_weights` or an offload.'
                )
            return super().load_state_dict(state_dict, strict, assign)

    def load_lora_adapter(
        self,
        pretrained_model_name_or_path_or_dict: AdapterSource,
        prefix: str | None = "transformer",
        hotswap: bool = False,
        *,
        adapter_name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        network_alphas: Mapping[str, float] | None = None,
        low_cpu_mem_usage: bool = True,  # It changes how diffusers loads, but not the result.
        **file_options: Any,
    ) -> None:
        """Unlike in diffusers, the prefix may be absent from the keys, and no key is ever left out."""
        from omni_models.loading.lora_layers import add_adapter

        source = pretrained_model_name_or_path_or_dict
        tensors, config = read_adapter(source, **file_options)
        tensors |= {key: torch.tensor(alpha) for key, alpha in (network_alphas or {}).items()}
        if prefix:
            tensors = {key.removeprefix(f"{prefix}."): tensor for key, tensor in tensors.items()}
        origin = {} if isinstance(source, Mapping) else {"source": os.fspath(source)}
        origin |= {key: file_options[key] for key in ("weight_name", "subfolder", "revision") if file_options.get(key)}

        with self._changing_layers(), self._changing_weights():
            name = adapter_name or next(f"default_{n}" for n in count() if f"default_{n}" not in adapter_names(self))
            weight: Weight = 1.0
            active, is_enabled = [name], True
            if hotswap:
                require_loaded(self, [name])
                active, weight = self.active_adapters(), adapters.loaded_weights(self)[name]
                is_enabled = not any(layer.disable_adapters for layer in lora_layers(self))
                self.delete_adapters(name)
            adapters.require_new_name(self, name)
            origin["digest"] = add_adapter(self, name, tensors, metadata or config)
            self.adapter_origins[name] = origin
            self._activate(active, {name: weight})
            for layer in lora_layers(self):  # New layers start enabled, whatever the others are.
                layer._disable_adapters = not is_enabled

    def add_adapter(self, adapter_config: Any, adapter_name: str = "default") -> None:
        from omni_models.loading.lora_layers import with_our_names

        with self._changing_layers(), self._changing_weights():
            adapters.require_new_name(self, adapter_name)
            super().add_adapter(with_our_names(self, adapter_config), peft_name(adapter_name))

    def save_lora_adapter(
        self,
        save_directory: str | os.PathLike[str],
        adapter_name: str = "default",
        upcast_before_saving: bool = False,
        safe_serialization: bool = True,
        weight_name: str | None = None,
    ) -> None:
        from omni_models.loading.lora_layers import adapter_state

        if not safe_serialization:
            raise ValueError("`safe_serialization` cannot be turned off: pickles are neither written nor read.")
        with self.weights_lock.using():
            require_loaded(self, [adapter_name])
            tensors, config = adapter_state(self, adapter_name)
            if upcast_before_saving:
                tensors = {key: tensor.float() for key, tensor in tensors.items()}
            write_adapter(save_directory, weight_name, tensors, config)

    def set_adapters(
        self, adapter_names: str | Sequence[str], weights: Weight | Sequence[Weight] | None = None
    ) -> None:
        names = _as_list(adapter_names)
        each = list(weights) if isinstance(weights, Sequence) else [weights] * len(names)
        if len(each) != len(names):
            raise ValueError(f"There are {len(names)} adapter names, but {len(each)} weights.")
        with self._changing_weights():
            adapters.require_choosable(self, names)
            self._activate(names, dict(zip(names, each, strict=True)))

    def set_adapter(self, adapter_name: str | Sequence[str]) -> None:
        """As in diffusers, the adapters keep their weights."""
        with self._changing_weights():
            adapters.require_choosable(self, _as_list(adapter_name))
            for layer in lora_layers(self):
                layer.set_adapter([peft_name(name) for name in _as_list(adapter_name)])

    def active_adapters(self) -> list[str]:
        return adapters.active_names(self)

    def disable_lora(self) -> None:
        with self._changing_weights():
            adapters.require_choosable(self, [])  # peft would unfuse in the middle of the next forward pass.
            for layer in lora_layers(self):
                layer.enable_adapters(False)

    def enable_lora(self) -> None:
        with self._changing_weights():
            for layer in lora_layers(self):
                layer.enable_adapters(True)

    disable_adapters = disable_lora
    enable_adapters = enable_lora

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        """The others stay as they are. peft would activate a different remaining adapter in each layer."""
        names = _as_list(adapter_names)
        with self._changing_layers(), self._changing_weights():
            adapters.require_choosable(self, names)
            still_active = [peft_name(name) for name in self.active_adapters() if name not in names]
            for layer in lora_layers(self):
                layer._active_adapter = still_active
            super().delete_adapters([peft_name(name) for name in dict.fromkeys(names)])
            self.adapter_origins = {name: origin for name, origin in self.adapter_origins.items() if name not in names}
            if not adapters.adapter_names(self):
                super().unload_lora()

    def unload_lora(self) -> None:
        with self._changing_layers(), self._changing_weights():
            self.baked_adapters += [
                self._described(name, weight) for name, weight in adapters.fused_weights(self).items()
            ]
            self.adapter_origins = {}
            super().unload_lora()

    def fuse_lora(
        self, lora_scale: float = 1.0, safe_fusing: bool = False, adapter_names: Sequence[str] | None = None
    ) -> None:
        """As in diffusers, except that the result is always checked, before any weight changes."""
        names = _as_list(adapter_names) if adapter_names else None
        with self._changing_layers():
            adapters.require_fusable(self, _finite(lora_scale), names)
            with self._merging():
                adapters.fuse(self, lora_scale, names)

    def unfuse_lora(self) -> None:
        with self._changing_layers():
            adapters.require_unfusable(self)
            with self._merging():
                super().unfuse_lora()

    def adapters_in_effect(self) -> list[dict[str, Any]]:
        """For saved settings: the origin and the weight of every adapter that a forward pass would apply."""
        weights = adapters.fused_weights(self) | adapters.active_weights(self)
        return self.baked_adapters + [self._described(name, weight) for name, weight in weights.items() if weight != 0]

    def _described(self, name: str, weight: float | None) -> dict[str, Any]:
        return {"name": name, **self.adapter_origins.get(name, {}), "weight": weight}

    def _activate(self, names: Sequence[str], weights: Mapping[str, Weight]) -> None:
        layers = {self._keys.published(name): layer for name, layer in self.named_modules() if adapters.is_lora(layer)}
        for name, weight in weights.items():
            for layer, scale in zip(layers.values(), _scales(weight, list(layers)), strict=True):
                layer.set_scale(peft_name(name), scale)
        for layer in layers.values():
            layer._active_adapter = [peft_name(name) for name in names]  # peft's `set_adapter` turns gradients on.

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        with self.weights_lock.changing(), restored_on_error(self):
            self.release_graphs()
            yield

    @contextmanager
    def _changing_layers(self) -> Iterator[None]:
        with self.weights_lock.changing():
            if is_offloaded(self):
                raise ValueError("Load, fuse and unload adapters before turning an offload on.")
            yield

    @contextmanager
    def _merging(self) -> Iterator[None]:
        """Keeping the old weights would double their memory, and undoing a merge rounds. So Ctrl-C has to wait."""
        with deferred_interrupts(), restored_on_error(self, weights=False), adapters.merges_undone_on_error(self):
            self.release_graphs()
            yield
            for module in self.modules():
                if isinstance(module, Sublayer):  # peft may have put a merged weight in a tensor of its own.
                    module.pack_weights()


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _scales(weight: Weight, layers: list[str]) -> list[float]:
    if not isinstance(weight, Mapping):
        return [_finite(1.0 if weight is None else weight)] * len(layers)

    def holds(layer: str, part: str) -> bool:
        return f".{part}." in f".{layer}."  # layers.1 is not a part of layers.10

    if unknown := [part for part in weight if not any(holds(layer, part) for layer in layers)]:
        raise ValueError(f"The weights name {unknown[0]!r}, but no layer with an adapter has that in its name.")
    return [_finite(next((weight[part] for part in weight if holds(layer, part)), 1.0)) for layer in layers]


def _finite(weight: object) -> float:
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
        raise ValueError(f"An adapter's weight should be a finite number (got {weight!r}).")
    return float(weight)
