"""diffusers' LoRA methods of a pipeline, which its own Cosmos3 pipeline lacks, and the `lora` argument of a call."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.loading import adapters
from omni_models.loading.keys import COSMOS3_KEYS
from omni_models.loading.lora_files import AdapterSource, read_adapter, write_adapter
from omni_models.loading.lora_formats import with_config_applied
from omni_models.runtime.memory import is_offloaded
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.extras import require
from omni_pipelines.spec.files import PathLike


class LoraMethods:
    """An adapter belongs to the transformer, so it holds for every pipeline that shares that.

    Each method waits for the running calls to end, and then takes effect wholly or not at all.
    """

    transformer: Cosmos3VFMTransformer

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: AdapterSource,
        adapter_name: str | None = None,
        hotswap: bool = False,
        *,
        weight_name: str | None = None,
        **hub_options: Any,
    ) -> None:
        """Load a .safetensors file, a folder or Hub id with one (or `weight_name`), or tensors. It becomes active.

        With `hotswap` it replaces the loaded adapter `adapter_name`, and what is active stays so.
        """
        require("peft", "lora")
        source = pretrained_model_name_or_path_or_dict
        self.transformer.load_lora_adapter(
            source, hotswap=hotswap, adapter_name=adapter_name, weight_name=weight_name, **hub_options
        )

    def set_adapters(self, adapter_names: str | Sequence[str], adapter_weights: Any = None) -> None:
        """Make these, and only these, active. A weight is a number, or `{"transformer": number}`."""
        if isinstance(adapter_weights, Sequence):
            weights = [_transformer_weight(weight) for weight in adapter_weights]
        else:
            weights = _transformer_weight(adapter_weights)
        self.transformer.set_adapters(adapter_names, weights)

    def get_active_adapters(self) -> list[str]:
        return self.transformer.active_adapters()

    def get_list_adapters(self) -> dict[str, list[str]]:
        names = adapters.adapter_names(self.transformer)
        return {"transformer": names} if names else {}

    def choosable_adapters(self) -> dict[str, str]:
        """A label for each name that a call's `lora` may hold. An adapter without a name is called after its file."""
        if adapters.fused_weights(self.transformer) or is_offloaded(self.transformer):
            return {}
        labels = {}
        for name in adapters.adapter_names(self.transformer):
            source = self.transformer.adapter_origins.get(name, {}).get("source")
            labels[name] = name
            if source and name.startswith("default"):
                labels[name] = Path(source).name.removesuffix(".safetensors")
        uses = Counter(labels.values())  # Files in different folders may have the same name.
        return {name: label if uses[label] == 1 else f"{label} ({name})" for name, label in labels.items()}

    def disable_lora(self) -> None:
        self.transformer.disable_lora()

    def enable_lora(self) -> None:
        self.transformer.enable_lora()

    def delete_adapters(self, adapter_names: str | Sequence[str]) -> None:
        self.transformer.delete_adapters(adapter_names)

    def set_lora_device(self, adapter_names: Sequence[str], device: torch.device | str | int) -> None:
        """Move adapters, say to the CPU while they are not active."""
        with self.transformer._changing_weights():
            adapters.move_adapters(self.transformer, adapter_names, torch.device(device))

    def enable_lora_hotswap(self, target_rank: int = 128, check_compiled: str = "error") -> None:
        """`hotswap=True` works without this. Unlike in diffusers, adapters are not padded to `target_rank`."""
        warnings.warn("Hotswapping needs no preparation here, but a compiled model may compile again.", stacklevel=2)

    def fuse_lora(
        self,
        lora_scale: float = 1.0,
        adapter_names: Sequence[str] | None = None,
        *,
        components: Sequence[str] = ("transformer",),
        safe_fusing: bool = True,
    ) -> None:
        """Add the active adapters into the weights, so that they cost no time. The sums are always checked first."""
        _require_transformer(components)
        if not adapters.adapter_names(self.transformer):
            raise ValueError("No adapter is loaded.")
        self.transformer.fuse_lora(lora_scale, safe_fusing=True, adapter_names=adapter_names)

    def unfuse_lora(self, components: Sequence[str] = ("transformer",)) -> None:
        _require_transformer(components)
        self.transformer.unfuse_lora()

    @property
    def fused_loras(self) -> set[str]:
        return set(adapters.fused_weights(self.transformer))

    @property
    def num_fused_loras(self) -> int:
        return len(self.fused_loras)

    def unload_lora_weights(self) -> None:
        """Remove every adapter. What was fused stays in the weights."""
        self.transformer.unload_lora()

    @classmethod
    def lora_state_dict(
        cls, pretrained_model_name_or_path_or_dict: AdapterSource, *, return_lora_metadata: bool = False, **options: Any
    ) -> Any:
        """The file's tensors and its `LoraConfig`, or else tensors into which the config's alpha is multiplied."""
        tensors, config = read_adapter(pretrained_model_name_or_path_or_dict, **options)
        if return_lora_metadata:
            return tensors, config or None
        return with_config_applied(tensors, config) if config else tensors

    @classmethod
    def save_lora_weights(
        cls,
        save_directory: PathLike,
        transformer_lora_layers: Mapping[str, Tensor],
        is_main_process: bool = True,
        weight_name: str | None = None,
        save_function: Callable[..., Any] | None = None,
        safe_serialization: bool = True,
        transformer_lora_adapter_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the tensors of `peft.get_peft_model_state_dict` under the published names."""
        if save_function is not None or not safe_serialization:
            raise ArgumentError("An adapter is written as safetensors only: leave out `save_function` and its kin.")
        if not is_main_process:
            return
        tensors = {f"transformer.{COSMOS3_KEYS.published(key)}": x for key, x in transformer_lora_layers.items()}
        config = {f"transformer.{key}": value for key, value in (transformer_lora_adapter_metadata or {}).items()}
        write_adapter(save_directory, weight_name, tensors, config)


def _transformer_weight(weight: Any) -> Any:
    if not isinstance(weight, Mapping):
        return weight
    _require_transformer(list(weight))
    return weight["transformer"]


def _require_transformer(components: Sequence[str]) -> None:
    if list(components) != ["transformer"]:
        raise ValueError(f"Only the component 'transformer' has adapters (got {components!r}).")


def transformer_for_call(shared: Cosmos3VFMTransformer, lora: Mapping[str, float] | None) -> Cosmos3VFMTransformer:
    """The shared transformer, or a view of it in which the call's own adapters are active."""
    if lora is None:
        adapters.require_whole(shared)
        return shared
    adapters.require_choosable(shared, list(lora))
    if not adapters.adapter_names(shared):
        return shared
    if is_offloaded(shared):
        raise ArgumentError("`lora` does not go with an offload. Use `set_adapters`, or `low_memory`.")
    view = adapters.with_adapters(shared, dict(sorted(lora.items())))
    if view.graph_runner is not None:
        warnings.warn("Calls with `lora` are not compiled or replayed as graphs. `set_adapters` is.", stacklevel=1)
        view.graph_runner = None
    return view
