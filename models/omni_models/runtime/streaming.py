"""Modules whose parameters stay on the meta device. For each use, a copy is filled from a file or from other ranks."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from omni_models.runtime.memory import free_bytes
from omni_models.runtime.ranks import Ranks

_ALIGNMENT = 256  # bytes
_HOST_ROOM_FOR_PINNING = 3  # times the tower's size. Pinned memory cannot be evicted, and torch rounds its size up.


def _with_weights(module: nn.Module, stored: Mapping[nn.Parameter, Tensor], device: torch.device) -> nn.Module:
    """A copy of the module that holds these weights. The module itself never changes, so threads can stream at once."""
    weights = {id(weight): weight for weight in module.parameters()}
    for empty, tensor in stored.items():
        weights[id(empty)] = nn.Parameter(tensor.to(device, empty.dtype), requires_grad=False)
    return copy.deepcopy(module, weights)


def _absent(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters on the meta device, under the names that they had before a LoRA wrapped their layer."""
    return {key.replace(".base_layer", ""): weight for key, weight in module.named_parameters() if weight.is_meta}


class _FlatLayout:
    """The offsets of a layer's meta weights in one flat byte buffer, so that a layer is transferred in one copy."""

    def __init__(self, layer: nn.Module) -> None:
        self.spans: dict[str, tuple[slice, torch.dtype]] = {}
        self.nbytes = 0
        for key, weight in _absent(layer).items():
            self.spans[key] = (slice(self.nbytes, self.nbytes + weight.nbytes), weight.dtype)
            padding = -weight.nbytes % _ALIGNMENT
            self.nbytes += weight.nbytes + padding

    def views(self, layer: nn.Module, buffer: Tensor) -> dict[nn.Parameter, Tensor]:
        views = {}
        for key, weight in _absent(layer).items():
            span, dtype = self.spans[key]
            views[weight] = buffer[span].view(dtype).view(weight.shape)
        return views

    def write(self, layer: nn.Module, stored: Mapping[nn.Parameter, Tensor], buffer: Tensor) -> None:
        for weight, view in self.views(layer, buffer).items():
            view.copy_(stored[weight])


class WeightStream:
    """Fills modules from a checkpoint. `read` gives memory-mapped tensors for our parameter names."""

    def __init__(self, read: Callable[[Iterable[str]], dict[str, Tensor]]) -> None:
        self._read = read
        self._pinned: dict[int, Tensor] | None = None  # by layer, if the host has room to keep them
        self._pinned_layout: dict[str, tuple[slice, torch.dtype]] = {}

    def mapped(self, name: str, module: nn.Module) -> dict[nn.Parameter, Tensor]:
        keys = {weight: f"{name}.{key}" for key, weight in _absent(module).items()}
        stored = self._read(keys.values())
        return {weight: stored[key] for weight, key in keys.items()}

    def filled(self, name: str, module: nn.Module, device: torch.device) -> nn.Module:
        return _with_weights(module, self.mapped(name, module), device).to(device)  # `to` packs the weights.

    def layers(self, name: str, layers: nn.ModuleList, device: torch.device) -> Iterator[nn.Module]:
        """Yields the layers of a stack one at a time, with their weights loaded."""
        if device.type == "cuda":
            return self._fetched_ahead(name, layers, device)
        return (self.filled(f"{name}.{index}", layer, device) for index, layer in enumerate(layers))

    def _fetched_ahead(self, name: str, layers: nn.ModuleList, device: torch.device) -> Iterator[nn.Module]:
        """Prefetches the next layer from pinned memory on a second CUDA stream, so two layers are on the GPU."""
        layout = _FlatLayout(layers[0])
        kept = self._kept_for(layout, len(layers))
        computing = torch.cuda.current_stream(device)
        copying = torch.cuda.Stream(device)

        def fetch(index: int) -> Tensor:
            pinned = kept.get(index) if kept else None
            if pinned is None:
                pinned = self._pin(f"{name}.{index}", layers[index], layout)
            if kept is not None:
                kept[index] = pinned
            buffer = torch.empty_like(pinned, device=device)
            copying.wait_stream(computing)  # An earlier layer may still be reading this memory.
            with torch.cuda.stream(copying):
                return buffer.copy_(pinned, non_blocking=True)

        try:
            buffers = deque([fetch(0)])
            for index, layer in enumerate(layers):
                computing.wait_stream(copying)
                if index + 1 < len(layers):
                    buffers.append(fetch(index + 1))
                yield _with_weights(layer, layout.views(layer, buffers.popleft()), device)
        finally:
            computing.wait_stream(copying)  # After an error, a buffer may be freed while its copy is still running.

    def _kept_for(self, layout: _FlatLayout, count: int) -> dict[int, Tensor] | None:
        """The pinned layers to reuse, or None if the host has no room to keep them. A new dtype clears them."""
        if layout.spans != self._pinned_layout:
            self._pinned = None  # Release the old layers before measuring free memory.
            has_room = free_bytes(torch.device("cpu")) > _HOST_ROOM_FOR_PINNING * count * layout.nbytes
            if has_room:
                self._pinned = {}
            self._pinned_layout = layout.spans
        return self._pinned

    def _pin(self, name: str, layer: nn.Module, layout: _FlatLayout) -> Tensor:
        pinned = torch.empty(layout.nbytes, dtype=torch.uint8, pin_memory=True)
        layout.write(layer, self.mapped(name, layer), pinned)
        return pinned


class ShardedLayers:
    """Each rank keeps an equal share of every layer's bytes. A layer is gathered while the one before it runs."""

    def __init__(self, source: WeightStream, name: str, layers: nn.ModuleList, ranks: Ranks) -> None:
        self.ranks = ranks
        self.layout = _FlatLayout(layers[0])
        self.shares: list[Tensor] = []
        share_bytes = math.ceil(self.layout.nbytes / ranks.size)
        start = ranks.rank * share_bytes
        for index, layer in enumerate(layers):
            whole = torch.zeros(share_bytes * ranks.size, dtype=torch.uint8)
            self.layout.write(layer, source.mapped(f"{name}.{index}", layer), whole)
            self.shares.append(whole[start : start + share_bytes].to(ranks.device, copy=True))

    def filled(self, layers: nn.ModuleList) -> Iterator[nn.Module]:
        coming = self.ranks.all_gather(self.shares[0])
        for index, layer in enumerate(layers, 1):
            whole = coming.result().flatten()
            if index < len(layers):
                coming = self.ranks.all_gather(self.shares[index])
            yield _with_weights(layer, self.layout.views(layer, whole), whole.device)


def keeping_meta(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps the conversion of `.to()`, so that a meta tensor takes the new dtype but stays on the meta device."""

    def convert_unless_meta(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return convert(tensor)
        new_dtype = convert(torch.empty(0, dtype=tensor.dtype)).dtype
        return tensor.to(new_dtype)

    return convert_unless_meta
