"""What is particular to loading and saving Cosmos3's transformer: streamed or sharded towers, and FP8 scales."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_models.cosmos3 import residency
from omni_models.cosmos3.community import refuse_by_files, refuse_by_tensors
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.variants import CAUSAL_MARKS, WORLD_KEY
from omni_models.layers.rotated import RotatedLinear
from omni_models.layers.sublayer import Sublayer
from omni_models.loading.adapters import adapter_names
from omni_models.loading.convrot import transformer_files
from omni_models.loading.files import checking, read_json, staged_weights, write_json, write_weights
from omni_models.loading.keys import COSMOS3_KEYS
from omni_models.loading.quantization import require_known
from omni_models.loading.weights import StoredWeights, load_weights
from omni_models.runtime.streaming import ShardedLayers, WeightStream

PUBLISHED_CLASS = "Cosmos3OmniTransformer"
TEXT_PARTS = tuple(f"{name}." for name in residency.TEXT_MODULES)  # the prefixes of their weights' names


def read_config(folder: Path) -> Cosmos3Config:
    path = folder / "config.json"
    refuse_by_files(folder)
    with checking(path):
        return Cosmos3Config(**read_json(path))


def load_transformer(
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    *,
    quantize: str | None,
    low_memory: bool,
    streamed: bool,
    sharded: bool,
) -> None:
    """Fills a transformer that is on the meta device."""
    is_fp8 = bool(model.spec.quantization_config)
    require_known(quantize)
    if quantize is not None and is_fp8:
        raise ValueError("`quantize` is for a checkpoint that is not quantized, and this one is in FP8.")
    if quantize is not None and sharded:
        raise ValueError("`quantize` does not go with `shard_weights`. To shard 8-bit weights, load an FP8 checkpoint.")

    left_out: tuple[str, ...] = ()
    stays_in_files = sharded or (streamed and quantize is None)
    if low_memory or stays_in_files:
        left_out += TEXT_PARTS
    if stays_in_files:
        left_out += ("gen_layers.",)

    def is_calibration_data(key: str) -> bool:
        return is_fp8 and "_quantizer." in key

    stored = StoredWeights(transformer_files(folder), COSMOS3_KEYS)
    refuse_by_tensors(stored.files, is_nvidia_fp8=is_fp8)
    load_weights(model, stored, dtype, is_unused=is_calibration_data, left_out=left_out, quantize=quantize)
    model.quantization = quantize
    model.stored_dtype = stored.files.dtype_of("embed_tokens.weight")
    if is_fp8:
        _note_shared_input_scales(model.gen_layers, stored)
    if left_out or streamed:
        model.stream = WeightStream(stored.read, model.weights_lock.mapped_files[-1])
    if sharded:
        model.shards = ShardedLayers(model.stream, "gen_layers", model.gen_layers, model.ranks)
    if streamed:  # Quantized layers wait on the host.
        residency.release_towers(model)


def _note_shared_input_scales(gen_layers: nn.Module, stored: StoredWeights) -> None:
    """Calibration gives projections that read one input the same scale. Checking it here saves a sync in each step."""
    names = {module: name for name, module in gen_layers.named_modules(prefix="gen_layers")}
    for sublayer in names:
        if isinstance(sublayer, Sublayer):
            scales = stored.read(f"{names[linear]}.input_scale" for linear in sublayer.input_projections)
            sublayer.shares_input_scale = len({scale.item() for scale in scales.values()}) == 1


def save_transformer(model: Any, folder: Path, max_shard_size: int | str) -> None:
    if adapter_names(model):
        raise ValueError("A LoRA is loaded. To save it in the weights, call `fuse_lora` and `unload_lora_weights`.")
    if model.quantization or any(type(weight) is not nn.Parameter for weight in model.parameters()):
        raise ValueError("Weights that `quantize` made cannot be saved. Quantize again on loading.")
    if any(isinstance(module, RotatedLinear) for module in model.modules()):
        raise ValueError("ConvRot weights cannot be saved. Copy the folder that they were loaded from.")
    if model.shards is not None:
        raise ValueError("Sharded weights cannot be saved. Load the model without `shard_weights`.")

    weights = model.state_dict()
    if model.stream is not None:
        weights |= model.stream.on_the_host({key: weight for key, weight in weights.items() if weight.is_meta})
    config = model.spec.model_dump()
    if not config["quantization_config"]:
        del config["quantization_config"]
    if model.spec.is_causal:
        config |= CAUSAL_MARKS
    else:
        del config[WORLD_KEY]
    with staged_weights(folder) as aside:
        write_weights(aside, {COSMOS3_KEYS.published(name): x for name, x in weights.items()}, max_shard_size)
        write_json(aside / model.config_name, {"_class_name": PUBLISHED_CLASS, **config})
