"""diffusers' LoRA methods, which its own Cosmos3 pipeline lacks."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni_models.checkpoint import CheckpointError, locate, read_json
from omni_models.memory import is_offloaded
from omni_pipelines.extras import require
from omni_pipelines.media.files import PathLike


class LoraMethods:
    """An adapter belongs to the transformer, so it holds for every pipeline that shares it."""

    transformer: Any

    def load_lora_weights(
        self,
        pretrained_model_name_or_path_or_dict: PathLike | Mapping[str, Tensor],
        adapter_name: str | None = None,
        *,
        weight_name: str | None = None,
        **hub_options: Any,
    ) -> None:
        """A .safetensors file, a folder or Hub id with one (or `weight_name`), or its tensors. It becomes active."""
        lora, source = require("omni_models.cosmos3.lora", "lora"), pretrained_model_name_or_path_or_dict
        self._prepare_swap()
        if isinstance(source, Mapping) and (weight_name or hub_options):
            raise ValueError("`weight_name` and the Hub's options do not go with a dict of tensors.")
        tensors, config = (source, {}) if isinstance(source, Mapping) else _read(source, weight_name, hub_options)
        lora.add_adapter(self.transformer, adapter_name or f"default_{len(self._adapters)}", tensors, config)

    def set_adapters(
        self, adapter_names: str | Sequence[str], adapter_weights: float | Sequence[float] | None = None
    ) -> None:
        """Make these, and only these, active."""
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        if unknown := set(names) - set(self._adapters):
            raise ValueError(f"There is no adapter {min(unknown)!r}. The loaded ones are {self._adapters}.")
        if any(getattr(module, "merged_adapters", None) for module in self.transformer.modules()):
            raise ValueError("A fused adapter cannot change. Call `unfuse_lora` first.")
        weights = list(adapter_weights) if isinstance(adapter_weights, Sequence) else adapter_weights
        self._drop_graphs()
        self.transformer.set_adapters(names, weights)
        self.transformer.requires_grad_(False)

    def fuse_lora(self, lora_scale: float = 1.0, adapter_names: Sequence[str] | None = None) -> None:
        """Add the active adapters into the weights, so that they cost no time."""
        self._prepare_swap()
        if not self._adapters:
            raise ValueError("No adapter is loaded.")
        bases = [module.base_layer.weight for module in self.transformer.modules() if hasattr(module, "base_layer")]
        if any(weight.is_meta or type(weight) is not nn.Parameter or weight.dtype.itemsize == 1 for weight in bases):
            raise ValueError("An adapter cannot be fused into quantized or streamed weights. It works unfused.")
        self.transformer.fuse_lora(lora_scale, safe_fusing=True, adapter_names=adapter_names and list(adapter_names))

    def unfuse_lora(self) -> None:
        self._prepare_swap()
        self.transformer.unfuse_lora()

    def unload_lora_weights(self) -> None:
        """Remove every adapter. What was fused stays in the weights."""
        self._prepare_swap()
        self.transformer.unload_lora()

    @property
    def _adapters(self) -> list[str]:
        return list(getattr(self.transformer, "peft_config", {}))

    def _prepare_swap(self) -> None:
        if is_offloaded(self.transformer):
            raise ValueError("Load, fuse and unload adapters before turning an offload on.")
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        """A call looks for changed weights only as it starts, and a callback may change them."""
        self.transformer.release_graphs()


def _read(source: PathLike, weight_name: str | None, hub_options: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict]:
    """The tensors, and the `LoraConfig` from diffusers' metadata or from peft's file."""
    path = Path(source).expanduser()
    if not path.is_file():
        if path.suffix == ".safetensors":
            raise FileNotFoundError(f"There is no file {path}.")
        folder = locate(source, [weight_name or "*.safetensors", "adapter_config.json"], **hub_options)
        files = [folder / weight_name] if weight_name else sorted(folder.glob("*.safetensors"))
        if len(files) != 1 or not files[0].is_file():
            raise CheckpointError(f"{folder} should hold one .safetensors file, or `weight_name` should name one.")
        path = files[0]
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            config = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    except (SafetensorError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged or no .safetensors file; pickles are not read: {error}") from None
    if not config and path.stem == "adapter_model":
        config = read_json(path.with_name("adapter_config.json"))
    return tensors, {key.removeprefix("transformer."): value for key, value in config.items()}
