"""Layers whose parameters stay on the meta device. For each use, a copy gets its weights from a file or the ranks."""

import copy
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from omni_models import checkpoint
from omni_models.cosmos3.keys import published_key
from omni_models.ranks import Ranks

_ALIGNMENT = 256  # bytes


def _with_weights(module: nn.Module, stored: Mapping[nn.Parameter, Tensor], device: torch.device) -> nn.Module:
    """A copy. The module itself never changes, so threads can stream at once."""
    weights = {id(weight): weight for weight in module.parameters()}
    for empty, tensor in stored.items():
        weights[id(empty)] = nn.Parameter(tensor.to(device, empty.dtype), requires_grad=False)
    return copy.deepcopy(module, weights)


def _absent(module: nn.Module) -> dict[str, nn.Parameter]:
    """A LoRA's own parameters are there, and it wraps the others in a `base_layer`."""
    return {key.replace(".base_layer", ""): weight for key, weight in module.named_parameters() if weight.is_meta}


class TextSource:
    """The files of a streamed text tower."""

    def __init__(self, files: checkpoint.WeightFiles) -> None:
        self.files = files

    def mapped(self, name: str, module: nn.Module) -> dict[nn.Parameter, Tensor]:
        keys = {weight: published_key(f"{name}.{key}") for key, weight in _absent(module).items()}
        stored = self.files.read(keys.values())
        return {weight: stored[key] for weight, key in keys.items()}

    def filled(self, name: str, module: nn.Module, device: torch.device) -> nn.Module:
        return _with_weights(module, self.mapped(name, module), device)


class ShardedLayers:
    """Each rank keeps an equal share of every layer's bytes. A layer is gathered while the one before it runs."""

    def __init__(self, source: TextSource, layers: nn.ModuleList, ranks: Ranks) -> None:
        self.ranks, self.shares = ranks, []
        self.layout: dict[str, tuple[slice, torch.dtype]] = {}  # the same for every layer
        end = 0
        for key, weight in _absent(layers[0]).items():
            self.layout[key] = (slice(end, end + weight.nbytes), weight.dtype)
            end += weight.nbytes + -weight.nbytes % _ALIGNMENT
        each = -(-end // ranks.size)
        for index, layer in enumerate(layers):
            stored = source.mapped(f"gen_layers.{index}", layer)
            whole = torch.zeros(each * ranks.size, dtype=torch.uint8)
            for key, weight in _absent(layer).items():
                whole[self.layout[key][0]].view(weight.dtype).copy_(stored[weight].flatten())
            self.shares.append(whole[ranks.rank * each : (ranks.rank + 1) * each].to(ranks.device, copy=True))

    def filled(self, layers: nn.ModuleList) -> Iterator[nn.Module]:
        coming = self.ranks.gather(self.shares[0])
        for index, layer in enumerate(layers, 1):
            whole, stored = coming.result().flatten(), {}
            if index < len(layers):
                coming = self.ranks.gather(self.shares[index])
            for key, weight in _absent(layer).items():
                span, dtype = self.layout[key]
                stored[weight] = whole[span].view(dtype).view(weight.shape)
            yield _with_weights(layer, stored, whole.device)


def keeping_meta(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What `.to()` does to a tensor, except that one without data only takes the dtype."""
    return lambda x: x.to(convert(torch.empty(0, dtype=x.dtype)).dtype) if x.is_meta else convert(x)
