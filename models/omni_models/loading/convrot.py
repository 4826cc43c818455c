"""Reads the community's ConvRot checkpoints. They keep the published config and key names.

Each quantized linear has a `comfy_quant` tensor, whose bytes are JSON that names its format.
"""

import json
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveInt, model_validator
from torch import Tensor, nn

from omni_models.layers.rotated import RotatedInt4Linear, RotatedInt8Linear, RotatedLinear
from omni_models.loading.files import WEIGHTS, CheckpointError, WeightFiles, checking
from omni_models.loading.keys import KeyMap

MARK = ".comfy_quant"
_MAX_MARK_BYTES = 4096


class _Mark(BaseModel):
    format: Literal["int8_tensorwise", "awq_w4a16"]
    convrot: bool | None = None
    convrot_groupsize: PositiveInt = 256  # of int8
    group_size: PositiveInt = 32  # of int4

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, mark: Any) -> Any:
        """ComfyUI also reads these keys from an inner `params`."""
        has_params = isinstance(mark, dict) and isinstance(mark.get("params"), dict)
        return mark["params"] | mark if has_params else mark


def transformer_files(folder: Path) -> WeightFiles:
    """The published files if there are any, or else the folder's one ConvRot file, whatever its name."""
    others = [path for path in sorted(folder.glob("*.safetensors")) if not path.name.startswith((WEIGHTS, "."))]
    if any(folder.glob(f"{WEIGHTS}*.safetensors")):
        if others:
            warnings.warn(f"{others[0]} is not read, since the {WEIGHTS} files beside it come first.", stacklevel=1)
        return WeightFiles(folder, strip="model.")

    candidates = {path.name: WeightFiles(folder, path.stem, strip="model.") for path in others}
    marked = [name for name, files in candidates.items() if is_convrot(files)]
    if len(marked) > 1:
        raise CheckpointError(f"{folder} holds several quantized transformers ({', '.join(marked)}). Keep one there.")
    return candidates[marked[0]] if marked else WeightFiles(folder, strip="model.")


def is_convrot(files: WeightFiles) -> bool:
    return any(key.endswith(MARK) for key in files.shapes)


def adopt_convrot(model: nn.Module, files: WeightFiles, keys: KeyMap) -> set[str]:
    """In a model on the meta device, replaces each linear that the files mark. Returns the keys of those marks."""
    if not is_convrot(files):
        return set()
    tensors = files.read(files.shapes)  # They are only mapped.
    marks = set()
    for name, module in list(model.named_modules()):
        published = keys.published(f"{name}.weight").removesuffix(".weight")
        if isinstance(module, nn.Linear) and published + MARK in tensors:
            weight, scale = tensors.get(f"{published}.weight"), tensors.get(f"{published}.weight_scale")
            subject = f"{published} in {files.folder}"
            mark = _read_mark(tensors[published + MARK], f"The mark of {subject}")
            model.set_submodule(name, _rotated_linear(module, mark, subject, weight, scale))
            marks.add(published + MARK)
    return marks


def _rotated_linear(
    source: nn.Linear, mark: _Mark, subject: str, weight: Tensor | None, scale: Tensor | None
) -> RotatedLinear:
    if weight is None or scale is None or weight.dtype != torch.int8:
        raise CheckpointError(f"{subject} is marked as {mark.format}, but lacks an int8 weight or its scale.")

    linear: RotatedLinear
    if mark.format == "int8_tensorwise":
        size = mark.convrot_groupsize if mark.convrot else 1
        linear = RotatedInt8Linear(source, size, scales_each_row=scale.ndim > 0)
    else:
        size = mark.group_size
        rotation_size = 1 if mark.convrot is False else size  # The published int4 files are rotated, and do not say so.
        linear = RotatedInt4Linear(source, rotation_size, group_size=size, scale_dtype=scale.dtype)
    if source.in_features % size or not _is_power(linear.rotation_size, linear.seed_size):
        raise CheckpointError(
            f"{subject} has groups of {size} columns. That should be a power of {linear.seed_size} "
            f"that divides its {source.in_features} columns."
        )
    return linear


def _read_mark(tensor: Tensor, subject: str) -> _Mark:
    if tensor.dtype != torch.uint8 or tensor.numel() > _MAX_MARK_BYTES:
        raise CheckpointError(f"{subject} should be at most {_MAX_MARK_BYTES} bytes of JSON.")
    try:
        content = json.loads(tensor.numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{subject} is not valid JSON: {error}") from error
    kind = content.get("format") if isinstance(content, dict) else None
    with checking(f"{subject}, of the format {kind!r},"):
        return _Mark.model_validate(content)


def _is_power(number: int, base: int) -> bool:
    return any(base**exponent == number for exponent in range(number.bit_length()))
