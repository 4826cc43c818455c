"""Brings published weights into the transformer: all at once, quantized, or with the text tower left in its files."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from omni_models import checkpoint
from omni_models.cosmos3.keys import published_key

TEXT_PARTS = ("embed_tokens.", "text_layers.", "norm.", "lm_head.")
QUANTIZATIONS = {"int8": "Int8WeightOnlyConfig", "fp8": "Float8WeightOnlyConfig"}


class TextSource:
    """The files of a streamed text tower, whose own parameters stay on the meta device."""

    def __init__(self, files: checkpoint.WeightFiles) -> None:
        self.files = files

    def mapped(self, name: str, module: nn.Module) -> dict[nn.Parameter, Tensor]:
        """The stored tensor of each parameter that the module lacks. A LoRA's own parameters it has."""
        keys = {
            weight: published_key(f"{name}.{key}".replace(".base_layer", ""))
            for key, weight in module.named_parameters()
            if weight.is_meta
        }
        stored = self.files.read(keys.values())
        return {weight: stored[key] for weight, key in keys.items()}

    def filled(self, name: str, module: nn.Module, device: torch.device) -> nn.Module:
        """A copy with its weights. The module itself never changes, so threads can stream at once."""
        weights = {id(weight): weight for weight in module.parameters()}
        for empty, stored in self.mapped(name, module).items():
            weights[id(empty)] = nn.Parameter(stored.to(device, empty.dtype), requires_grad=False)
        return copy.deepcopy(module, weights)


def keeping_meta(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `.to()` does to a tensor, except that one without data only takes the dtype."""
    return lambda x: x.to(convert(torch.empty(0, dtype=x.dtype)).dtype) if x.is_meta else convert(x)


def load_weights(
    model: Any, folder: Path, dtype: torch.dtype | None, *, low_memory: bool, quantize: str | None
) -> None:
    """`model` is on the meta device. Any weight that does not fit is an error."""
    files, is_fp8 = checkpoint.WeightFiles(folder, strip="model."), model.spec.quantization_config
    if quantize is not None and (quantize not in QUANTIZATIONS or is_fp8):
        raise ValueError(
            f"`quantize` should be int8 or fp8, for a checkpoint that is not quantized (got {quantize!r})."
        )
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
    load(lambda key: not (low_memory and key.startswith(TEXT_PARTS)))
    model.text_source = TextSource(files) if low_memory else None
