"""Normalizes actions by a data set's statistics, in the files that cosmos-framework has for them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_pipelines.media.text_files import read_json_file
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.files import is_path

_KEYS = {
    "quantile": ("q01", "q99"),
    "quantile_rot": ("q01", "q99"),
    "minmax": ("min", "max"),
    "meanstd": ("mean", "std"),
}
_SMALLEST_DIVISOR = 1e-8


class Normalizer(NamedTuple):
    """The model reads and writes `(action - centre) / scale`."""

    centre: Tensor  # [width]
    scale: Tensor

    def to_model(self, actions: Tensor) -> Tensor:
        return (actions - self.centre) / self.scale

    def from_model(self, values: Tensor) -> Tensor:
        return values * self.scale + self.centre


def read_normalizer(source: Any, method: str, width: int) -> Normalizer:
    """From a JSON file or its content. The lists are at its top, or in a block for the whole data set."""
    content = read_json_file(Path(source).expanduser()) if is_path(source) else source
    block = "global_raw" if method == "quantile_rot" else "global"
    try:
        lists = content[block] if block in content or block == "global_raw" else content
        first, second = torch.tensor(np.array([lists[key] for key in _KEYS[method]], np.float32))
    except (KeyError, TypeError, ValueError):
        where = f"in {block!r}" if block == "global_raw" else f"at its top or in {block!r}"
        raise ArgumentError(
            "With `action_normalization` {}, `action_statistics` needs the lists {} {}.",
            method,
            " and ".join(_KEYS[method]),
            where,
        ) from None
    if first.shape != (width,) or not (first + second).isfinite().all():
        raise ArgumentError("`action_statistics` should have {} finite numbers in each list, as an action has.", width)
    if method == "meanstd":
        return Normalizer(first, second.clamp(min=_SMALLEST_DIVISOR))
    half_range = (second - first).clamp(min=_SMALLEST_DIVISOR) / 2
    return Normalizer(first + half_range, half_range)
