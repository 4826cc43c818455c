"""diffusers' LoRA methods, which its own Cosmos3 pipeline lacks, and the `lora` argument of a call."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading.adapters import adapter_names as loaded_adapters
from omni_models.loading.adapters import has_fused_adapters, require_loaded, with_adapters
from omni_models.runtime.memory import is_offloaded
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike


class LoraMethods:
    """An adapter belongs to the transformer, so it holds for every pipeline that shares that.

    Each method waits for the running calls to end, and then takes effect wholly or not at all.
    """

    transformer: Any

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: PathLike | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        **hub_options: Any,
    ) -> None:
        """Load a .safetensors file, a folder or Hub id with one (or `weight_name`), or tensors. It becomes active."""
        lora_files = require("omni_models.loading.lora_files", "lora")
        source = pretrained_model_name_or_path_or_dict
        if not isinstance(source, Mapping):
            tensors, config = lora_files.read_adapter(source, weight_name, hub_options)
        elif weight_name or hub_options:
            raise ValueError("`weight_name` and the Hub's options do not go with a dict of tensors.")
        else:
            tensors, config = source, {}
        with self._changing_layers(), self.transformer._changing_weights():
            name = adapter_name or f"default_{len(loaded_adapters(self.transformer))}"
            lora_files.add_adapter(self.transformer, name, tensors, config)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Make these, and only these, active."""
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        weights = list(adapter_weights) if isinstance(adapter_weights, Sequence) else adapter_weights
        with self.transformer.weights_lock.changing():
            _require_choosable(self.transformer, names)
            self.transformer.set_adapters(names, weights)
            self.transformer.requires_grad_(False)

    def fuse_lora(self, lora_scale: float = 1.0, adapter_names: Sequence[str] | None = None) -> None:
        """Add the active adapters into the weights, so that they cost no time."""
        with self._changing_layers():
            if not loaded_adapters(self.transformer):
                raise ValueError("No adapter is loaded.")
            self.transformer.fuse_lora(lora_scale, safe_fusing=True, adapter_names=adapter_names)

    def unfuse_lora(self) -> None:
        with self._changing_layers():
            self.transformer.unfuse_lora()

    def unload_lora_weights(self) -> None:
        """Remove every adapter. What was fused stays in the weights."""
        with self._changing_layers():
            self.transformer.unload_lora()

    @contextmanager
    def _changing_layers(self) -> Iterator[None]:
        with self.transformer.weights_lock.changing():
            if is_offloaded(self.transformer):
                raise ValueError("Load, fuse and unload adapters before turning an offload on.")
            yield


def transformer_for_call(shared: Cosmos3VFMTransformer, lora: Mapping[str, float] | None) -> Cosmos3VFMTransformer:
    """The shared transformer, or a view of it in which the call's own adapters are active."""
    if lora is None:
        return shared
    _require_choosable(shared, list(lora))
    if not loaded_adapters(shared):
        return shared
    if is_offloaded(shared):
        raise ValueError("`lora` does not go with an offload. Use `set_adapters`, or `low_memory`.")
    view = with_adapters(shared, dict(sorted(lora.items())))
    if view.fixed is not None:
        warnings.warn("Calls with `lora` are not compiled or replayed as graphs. `set_adapters` is.", stacklevel=1)
        view.fixed = None
    return view


def _require_choosable(transformer: Cosmos3VFMTransformer, names: Sequence[str]) -> None:
    require_loaded(transformer, names)
    if has_fused_adapters(transformer):
        raise ValueError("A fused adapter cannot change. Call `unfuse_lora` first.")
