"""Published weights into the transformer (all at once, quantized, or left for streaming.py to fetch), and back."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from omni_models import checkpoint
from omni_models.cosmos3.keys import published_key
from omni_models.cosmos3.streaming import ShardedLayers, TextSource
from omni_models.projections import Fp8Linear
from omni_models.ranks import Ranks

PUBLISHED_CLASS = "Cosmos3OmniTransformer"
TEXT_PARTS = ("embed_tokens.", "text_layers.", "norm.", "lm_head.")
QUANTIZATIONS = {"int8": "Int8WeightOnlyConfig", "fp8": "Float8WeightOnlyConfig"}


def load_weights(
    model: Any,
    folder: Path,
    dtype: torch.dtype | None,
    *,
    low_memory: bool,
    quantize: str | None,
    sharers: Ranks | None,
) -> None:
    """`model` is on the meta device. Any weight that does not fit is an error."""
    files, is_fp8 = checkpoint.WeightFiles(folder, strip="model."), model.spec.quantization_config
    if quantize is not None and (quantize not in QUANTIZATIONS or is_fp8):
        raise ValueError(
            f"`quantize` should be int8 or fp8, for a checkpoint that is not quantized (got {quantize!r})."
        )
    if quantize is not None and sharers is not None:
        raise ValueError("`quantize` does not go with `shard_weights`. An FP8 checkpoint does.")
    found = {key: shape for key, shape in files.shapes.items() if not (is_fp8 and "_quantizer." in key)}  # calibration
    checkpoint.check_weights(folder, found, {published_key(key): x.shape for key, x in model.state_dict().items()})
    nn.Module.to(model.requires_grad_(False), dtype or files.dtype_of("embed_tokens.weight"))

    def load(wanted: Callable[[str], bool]) -> None:
        empty = {key: x for key, x in model.named_parameters() if x.is_meta and wanted(key)}
        stored = files.read_as({published_key(key): x.dtype for key, x in empty.items()})
        state = {key: stored[published_key(key)] for key, x in empty.items()}
        model.load_state_dict(state, strict=False, assign=True)

    if quantize is not None:
        from torchao import quantization

        for tower in ("gen_layers",) if low_memory else ("text_layers", "gen_layers"):
            for index, layer in enumerate(getattr(model, tower)):  # one at a time, so the whole is never there
                load(lambda key: key.startswith(f"{tower}.{index}."))  # noqa: B023
                for small in layer.parameters():
                    small.data = small.data.clone() if small.ndim == 1 else small.data  # or they keep the mapping
                quantization.quantize_(layer, getattr(quantization, QUANTIZATIONS[quantize])())
    absent = TEXT_PARTS * bool(low_memory or sharers) + ("gen_layers.",) * bool(sharers)
    load(lambda key: not key.startswith(absent))
    if is_fp8:
        _note_shared_input_scales(model, files)
    model.text_source = TextSource(files) if absent else None
    model.shards = ShardedLayers(model.text_source, model.gen_layers, sharers) if sharers else None


def _note_shared_input_scales(model: Any, files: checkpoint.WeightFiles) -> None:
    """Calibration gives layers that read one input the same scale. That is checked here, so that no pass has to."""
    keys = {module: published_key(f"{name}.input_scale") for name, module in _fp8_layers(model.gen_layers)}
    scales = files.read(keys.values())
    for layer in model.gen_layers:
        groups = (layer.qkv_projs, layer.mlp_projs)
        layer.shares_input_scales = all(len({scales[keys[one]].item() for one in group}) == 1 for group in groups)


def _fp8_layers(gen_layers: nn.Module) -> list[tuple[str, nn.Module]]:
    return [pair for pair in gen_layers.named_modules(prefix="gen_layers") if isinstance(pair[1], Fp8Linear)]


def save_weights(model: Any, folder: Path, max_shard_size: int | str) -> None:
    if getattr(model, "peft_config", None):
        raise ValueError("A LoRA is loaded. To save it in the weights, call `fuse_lora` and `unload_lora_weights`.")
    if any(type(weight) is not nn.Parameter for weight in model.parameters()):
        raise ValueError("Weights that `quantize` made cannot be saved. Quantize again on loading.")
    if model.shards is not None:
        raise ValueError("Sharded weights cannot be saved. Load the model without `shard_weights`.")
    stored = model.state_dict()
    for prefix in TEXT_PARTS if model.text_source else ():
        name = prefix.removesuffix(".")
        filled = model.text_source.filled(name, model.get_submodule(name), torch.device("cpu"))
        stored |= filled.state_dict(prefix=prefix)
    config = model.spec.model_dump(exclude=set() if model.spec.quantization_config else {"quantization_config"})
    with checkpoint.staged(folder) as aside:
        checkpoint.write_weights(aside, {published_key(key): x for key, x in stored.items()}, max_shard_size)
        checkpoint.write_json(aside / model.config_name, {"_class_name": PUBLISHED_CLASS, **config})
