"""Presents the DeltaNet projections of Qwen3-Next as those of Qwen3.5, which `GatedDeltaNet` has."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from omni_models.layers.config import DeltaNetConfig
from omni_models.loading.experts import StackedExpertFiles


class _Packed(NamedTuple):
    """Where a weight's rows lie in the stored tensor."""

    key: str
    rows: Tensor


class Qwen3NextFiles(StackedExpertFiles):
    """`in_proj_qkvz` holds q, k, v and z for each key head in turn, and `in_proj_ba` likewise b and a.

    A tensor of another size is left as it is, for the loader to name.
    """

    def __init__(self, folder: Path, stem: str, count: int, width: int, sizes: DeltaNetConfig) -> None:
        super().__init__(folder, stem, count, width)
        group = sizes.value_heads // sizes.key_heads
        q, k, v, z = _rows_of_parts(sizes.key_heads, [sizes.key_dim] * 2 + [group * sizes.value_dim] * 2)
        b, a = _rows_of_parts(sizes.key_heads, [group] * 2)
        self._packed: dict[str, _Packed] = {}
        self._unpack("qkvz", {"qkv": torch.cat([q, k, v]), "z": z}, width)
        self._unpack("ba", {"b": b, "a": a}, width)

    def _unpack(self, stored_name: str, parts: dict[str, Tensor], width: int) -> None:
        suffix, shape = f".in_proj_{stored_name}.weight", (sum(map(len, parts.values())), width)
        for key in [key for key in self.shapes if key.endswith(suffix) and self.shapes[key] == shape]:
            del self.shapes[key]
            for name, rows in parts.items():
                own_key = f"{key.removesuffix(suffix)}.in_proj_{name}.weight"
                self.shapes[own_key] = torch.Size([len(rows), width])
                self._packed[own_key] = _Packed(key, rows)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(keys)
        tensors = super().read(wanted - self._packed.keys())
        for key in wanted & self._packed.keys():
            stored_key, rows = self._packed[key]
            tensors[key] = super().read([stored_key])[stored_key][rows]
        return tensors


def _rows_of_parts(heads: int, sizes: list[int]) -> list[Tensor]:
    """Each part's row numbers, in a tensor that holds all the parts of one head after those of another."""
    rows = torch.arange(heads * sum(sizes), device="cpu").view(heads, -1)
    return [part.flatten() for part in rows.split(sizes, 1)]
