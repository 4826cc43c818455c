"""Presents the published layouts of experts' weights as the one that `Experts` has."""

import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from omni_models.loading.files import WeightFiles

_SEPARATE = re.compile(r"(.+\.experts\.)0\.down_proj\.weight")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class StackedExpertFiles(WeightFiles):
    """A layer has `experts.gate_up_proj` [count, 2 * inner, width] and `experts.down_proj` [count, width, inner].

    Qwen2-MoE and Qwen3-MoE store each expert by itself, and Qwen3-VL-MoE stores the stacks transposed. What fits
    neither is left as it is, for the loader to name.
    """

    def __init__(self, folder: Path, stem: str, count: int, width: int) -> None:
        super().__init__(folder, stem)
        self._separate: dict[str, list[str]] = {}
        self._transposed: set[str] = set()
        for key in list(self.shapes):
            if match := _SEPARATE.fullmatch(key):
                self._stack(match[1], count)
            elif key.endswith(".experts.down_proj"):
                self._orient(key.removesuffix("down_proj"), width)

    def _stack(self, prefix: str, count: int) -> None:
        for name, parts in _PARTS.items():
            keys = [f"{prefix}{expert}.{part}.weight" for expert in range(count) for part in parts]
            shapes = {self.shapes.get(key) for key in keys}
            shape = shapes.pop()
            if shapes or shape is None or len(shape) != 2:
                continue
            for key in keys:
                del self.shapes[key]
            self.shapes[prefix + name] = torch.Size([count, len(parts) * shape[0], shape[1]])
            self._separate[prefix + name] = keys

    def _orient(self, prefix: str, width: int) -> None:
        """One of the two stacks may be square, but never both."""
        gate_up, down = prefix + "gate_up_proj", prefix + "down_proj"
        match self.shapes.get(gate_up), self.shapes[down]:
            case (count, inputs, doubled), (_, inner, outputs) if inputs == outputs == width and doubled == 2 * inner:
                self.shapes[gate_up] = torch.Size([count, doubled, width])
                self.shapes[down] = torch.Size([count, width, inner])
                self._transposed |= {gate_up, down}

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        wanted = set(keys)
        tensors = super().read(wanted - self._separate.keys() - self._transposed)
        for key in wanted & self._separate.keys():
            parts = super().read(self._separate[key])
            tensors[key] = torch.cat([parts[part] for part in self._separate[key]]).view(self.shapes[key])
        for key in wanted & self._transposed:
            tensors[key] = super().read([key])[key].mT.contiguous()
        return tensors
