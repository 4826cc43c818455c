"""The one loader: it fills any of our networks from published weights, whole, in part or quantized."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from omni_models.layers.decoder import DecoderLayer
from omni_models.loading.convrot import adopt_convrot
from omni_models.loading.files import WeightFiles, check_weights
from omni_models.loading.keys import KeyMap
from omni_models.loading.quantization import quantize_layer

_INT8_OVERFLOWS = "torchao scales an int8 matmul only afterwards, so in float16 it overflows early. Prefer bfloat16."


@dataclass(frozen=True)
class StoredWeights:
    """A checkpoint's tensors under our names."""

    files: WeightFiles
    keys: KeyMap

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        published = {name: self.keys.published(name) for name in names}
        tensors = self.files.read(published.values())
        return {name: tensors[key] for name, key in published.items()}


def load_weights(
    model: Any,
    stored: StoredWeights,
    dtype: torch.dtype | None,
    *,
    is_unused: Callable[[str], bool],
    left_out: tuple[str, ...] = (),
    quantize: str | None = None,
) -> None:
    """Fills a model that is on the meta device. A missing, unexpected or misshapen tensor is an error.

    Args:
        dtype: None keeps the checkpoint's own.
        is_unused: Whether a published tensor belongs to a part that this model does not have.
        left_out: Prefixes of parameters that stay on the meta device, to be streamed later.
        quantize: Converts each decoder layer as soon as it is read, so the whole model is never in full precision.
    """
    marks = adopt_convrot(model, stored.files, stored.keys)
    if marks and quantize is not None:
        raise ValueError("`quantize` is for a checkpoint that is not quantized, and this one is in ConvRot.")
    found = {key: shape for key, shape in stored.files.shapes.items() if key not in marks and not is_unused(key)}
    expected = {stored.keys.published(name): weight.shape for name, weight in model.named_parameters()}
    check_weights(stored.files.folder, found, expected)

    own_dtype = stored.files.dtype_of(stored.keys.published("embed_tokens.weight"))
    if quantize == "int8" and (dtype or own_dtype) == torch.float16:
        warnings.warn(_INT8_OVERFLOWS, stacklevel=2)
    nn.Module.to(model, dtype or own_dtype)  # diffusers' own `to` would warn about the modules that stay float32.
    model.requires_grad_(False).eval()
    names = [name for name, _ in model.named_parameters() if not name.startswith(left_out)]

    if quantize is not None:
        # A list of all modules would keep the replaced linears alive, and with them their weights.
        layers = {prefix: module for prefix, module in model.named_modules() if isinstance(module, DecoderLayer)}
        for prefix, layer in layers.items():
            if not f"{prefix}.".startswith(left_out):
                _fill(model, stored, [name for name in names if name.startswith(f"{prefix}.")])
                quantize_layer(layer, quantize)
    _fill(model, stored, [name for name in names if model.get_parameter(name).is_meta])
    model.weights_lock.mapped_files.append(stored.files.mapped_by(model))


def _fill(model: nn.Module, stored: StoredWeights, names: list[str]) -> None:
    tensors = stored.read(names)
    for name in names:
        dtype = model.get_parameter(name).dtype
        if tensors[name].dtype != dtype:
            # Through a memory map of its own, whose pages are released as soon as this tensor is converted.
            tensors[name] = stored.read([name])[name].to(dtype)
    model.load_state_dict(tensors, strict=False, assign=True)
