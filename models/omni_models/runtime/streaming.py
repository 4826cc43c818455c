"""Modules whose parameters stay on the meta device. For each use, a copy is filled from a file or from other ranks."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_models.layers.stack import READING_THREADS, read_pages
from omni_models.runtime.fingerprint import weights_fingerprint
from omni_models.runtime.mapped_files import MappedFiles
from omni_models.runtime.memory import free_bytes
from omni_models.runtime.ranks import Ranks
from omni_models.runtime.rollback import deferred_interrupts

_ALIGNMENT = 256  # bytes
_PINNED_SHARE = 0.5  # of the host's free memory, since pinned memory cannot be evicted

Spans = dict[tuple[str, str], tuple[slice, torch.dtype]]  # by the names of a weight and of its part


def is_streamed(module: nn.Module) -> bool:
    return next(module.parameters()).is_meta


def stored_bytes(weight: Tensor) -> int:
    return sum(part.nbytes for part in _parts(weight).values())


def own_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that are not a LoRA's, under the names that they had before a LoRA wrapped their layer."""
    return {key.replace(".base_layer", ""): weight for key, weight in module.named_parameters() if "lora_" not in key}


def sharing_weights(module: nn.Module, replaced: Mapping[nn.Parameter, nn.Parameter] | None = None) -> nn.Module:
    """A copy of the module with the same parameters, apart from those that are `replaced`."""
    weights = {id(weight): weight for weight in module.parameters()}
    return copy.deepcopy(module, weights | {id(old): new for old, new in (replaced or {}).items()})


def _with_weights(module: nn.Module, stored: Mapping[nn.Parameter, Tensor], device: torch.device) -> nn.Module:
    """A copy of the module that holds these weights. The module itself never changes, so threads can stream at once."""
    return sharing_weights(module, _as_parameters(stored, device))


def _as_parameters(stored: Mapping[nn.Parameter, Tensor], device: torch.device) -> dict[nn.Parameter, nn.Parameter]:
    return {old: nn.Parameter(new.to(device, old.dtype), requires_grad=False) for old, new in stored.items()}


def _assign(module: nn.Module, replaced: Mapping[nn.Parameter, nn.Parameter]) -> None:
    """It writes into each module's own dict, which the views that `with_adapters` makes share."""
    with deferred_interrupts():
        for owner in module.modules():
            for key, old in owner.named_parameters(recurse=False):
                owner._parameters[key] = replaced.get(old, old)


def _absent(module: nn.Module) -> dict[str, nn.Parameter]:
    return {key: weight for key, weight in own_weights(module).items() if weight.is_meta}


def _parts(weight: Any) -> dict[str, Tensor]:
    """The plain tensors that a weight consists of. One of torchao's has its values and its scales."""
    if type(weight) in (Tensor, nn.Parameter):
        return {"": weight}
    names, _ = weight.__tensor_flatten__()
    return {name: getattr(weight, name) for name in names}


def _from_parts(like: Any, parts: Mapping[str, Tensor]) -> Tensor:
    if "" in parts:
        return parts[""]
    _, settings = like.__tensor_flatten__()
    return type(like).__tensor_unflatten__(parts, settings, like.shape, like.stride())


class _FlatLayout:
    """The offsets of a layer's meta weights in one flat byte buffer, so that a layer is transferred in one copy."""

    def __init__(self, layer: nn.Module) -> None:
        self.spans: Spans = {}
        self.nbytes = 0
        # Weights lie next to weights and scales next to scales, so that Q, K and V still share a matmul.
        by_kind = sorted(_absent(layer).items(), key=lambda item: item[0].rpartition(".")[2])
        for key, weight in by_kind:
            for name, part in _parts(weight).items():
                self.spans[key, name] = (slice(self.nbytes, self.nbytes + part.nbytes), part.dtype)
                padding = -part.nbytes % _ALIGNMENT
                self.nbytes += part.nbytes + padding

    def views(self, layer: nn.Module, buffer: Tensor) -> dict[nn.Parameter, Tensor]:
        views = {}
        for key, weight in _absent(layer).items():
            parts = {}
            for name, part in _parts(weight).items():
                span, dtype = self.spans[key, name]
                parts[name] = buffer[span].view(dtype).view(part.shape)
            views[weight] = _from_parts(weight, parts)
        return views

    def write(self, layer: nn.Module, stored: Mapping[nn.Parameter, Tensor], buffer: Tensor) -> None:
        for weight, view in self.views(layer, buffer).items():
            sources = _parts(stored[weight])
            for name, part in _parts(view).items():
                part.copy_(sources[name])


class _Pinned(NamedTuple):
    layout: _FlatLayout
    buffer: Tensor


class WeightStream:
    """Fills modules from a checkpoint. `read` gives memory-mapped tensors for our parameter names.

    A module is filled either for one use, as a copy, or in place until it is released again.
    """

    def __init__(self, read: Callable[[Iterable[str]], dict[str, Tensor]], mapped_files: MappedFiles) -> None:
        self.max_pinned_bytes: int | None = None  # If left out, it is measured when the first layer is pinned.
        self._read = read
        self._mapped_files = mapped_files
        self._pinned: dict[str, _Pinned] = {}  # by layer
        self._changed: dict[str, Tensor] = {}  # released weights that differ from the files, on the host
        self._as_loaded: dict[str, bytes] = {}  # the fingerprint of each module that `load` has filled

    def mapped(self, name: str, module: nn.Module) -> dict[nn.Parameter, Tensor]:
        keys = {weight: f"{name}.{key}" for key, weight in _absent(module).items()}
        stored = self._stored(keys.values())
        return {weight: stored[key] for weight, key in keys.items()}

    def _stored(self, keys: Iterable[str]) -> dict[str, Tensor]:
        return self._read(key for key in keys if key not in self._changed) | self._changed

    @torch.inference_mode(False)
    def filled(self, name: str, module: nn.Module, device: torch.device) -> nn.Module:
        return _with_weights(module, self.mapped(name, module), device).to(device)  # `to` packs the weights.

    def on_the_host(self, absent: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The values of these meta weights. It goes by their names, since a call may fill their modules meanwhile."""
        stored = self._stored(absent)
        return {key: stored[key].to(weight.dtype) for key, weight in absent.items()}

    @torch.inference_mode(False)
    def load(self, modules: Mapping[str, nn.Module], device: torch.device) -> None:
        """Fills these modules in place. The host holds only the few that are being read."""
        names = [name for name, module in modules.items() if is_streamed(module)]
        with ThreadPoolExecutor(READING_THREADS) as pool:
            for start in range(0, len(names), READING_THREADS):
                group = names[start : start + READING_THREADS]
                sources = pool.map(self._paged_in, group, map(modules.get, group))
                for name, stored in zip(group, sources, strict=True):
                    module = modules[name]
                    _assign(module, _as_parameters(stored, device))
                    module.to(device)  # This packs the weights.
                    self._mapped_files.watch(module)
                    self._as_loaded[name] = weights_fingerprint(own_weights(module).values())

    @torch.inference_mode(False)
    def release(self, name: str, module: nn.Module) -> None:
        """Empties the module in place. Only weights that are not as `load` left them are copied to the host."""
        if is_streamed(module):
            return
        weights = own_weights(module)
        if self._as_loaded.get(name) != weights_fingerprint(weights.values()):  # They are quantized, fused or edited.
            self._pinned.pop(name, None)
            self._changed |= {f"{name}.{key}": weight.detach().cpu() for key, weight in weights.items()}
        _assign(module, _as_parameters({weight: weight.detach() for weight in weights.values()}, torch.device("meta")))

    def _paged_in(self, name: str, module: Any) -> dict[nn.Parameter, Tensor]:
        if pinned := self._pinned_for(name, _FlatLayout(module)):
            return {weight: view.detach() for weight, view in pinned.layout.views(module, pinned.buffer).items()}
        stored = self.mapped(name, module)
        for tensor in stored.values():
            read_pages(tensor)
        return stored

    def layers(
        self, name: str, layers: nn.ModuleList, device: torch.device, indices: Sequence[int], *, is_hot: bool = False
    ) -> Iterator[nn.Module]:
        """Yields these layers of a stack with their weights. Drop each before you ask for the next.

        Args:
            is_hot: The stack runs in every step, so it may take the pinned memory of one that does not.
        """
        if device.type == "cuda":
            yield from self._fetched_ahead(name, layers, device, indices, is_hot)
            return
        for index in indices:
            layer = layers[index]
            yield self.filled(f"{name}.{index}", layer, device) if is_streamed(layer) else layer

    def _fetched_ahead(
        self, name: str, layers: nn.ModuleList, device: torch.device, indices: Sequence[int], is_hot: bool
    ) -> Iterator[nn.Module]:
        """Copies the next streamed layer on a second CUDA stream while earlier layers run, so two are on the GPU."""
        computing = torch.cuda.current_stream(device)
        copying = torch.cuda.Stream(device)
        unfetched = deque(index for index in indices if is_streamed(layers[index]))
        fetched: deque[nn.Module] = deque()

        @torch.inference_mode(False)  # torchao's tensors cannot be assembled in inference mode.
        def fetch_next() -> None:
            if not unfetched:
                return
            index = unfetched.popleft()
            layout, pinned = self._staged(f"{name}.{index}", layers[index], copying, is_hot)
            buffer = torch.empty_like(pinned, device=device)
            copying.wait_stream(computing)  # An earlier layer may still be reading this memory.
            with torch.cuda.stream(copying):
                buffer.copy_(pinned, non_blocking=True)
            fetched.append(_with_weights(layers[index], layout.views(layers[index], buffer), device))

        try:
            fetch_next()
            for index in indices:
                if is_streamed(layers[index]):
                    computing.wait_stream(copying)
                    fetch_next()
                    yield fetched.popleft()
                else:
                    yield layers[index]
        finally:
            computing.wait_stream(copying)  # After an error, a buffer may be freed while its copy is still running.

    def _staged(self, name: str, layer: nn.Module, copying: torch.cuda.Stream, is_hot: bool) -> _Pinned:
        """The layer in pinned memory, where it stays if there is room."""
        layout = _FlatLayout(layer)
        if pinned := self._pinned_for(name, layout):
            return pinned
        self._pinned.pop(name, None)
        stays = self._makes_room(name, layout.nbytes, is_hot)
        if not stays:
            copying.synchronize()  # Otherwise the host would run ahead of the GPU, and pin every layer on its way.
        pinned = _Pinned(layout, torch.empty(layout.nbytes, dtype=torch.uint8, pin_memory=True))
        layout.write(layer, self.mapped(name, layer), pinned.buffer)
        if stays:
            self._pinned[name] = pinned
        return pinned

    def _pinned_for(self, name: str, layout: _FlatLayout) -> _Pinned | None:
        """A change of dtype makes a pinned layer useless."""
        pinned = self._pinned.get(name)
        return pinned if pinned and pinned.layout.spans == layout.spans else None

    def _makes_room(self, name: str, nbytes: int, is_hot: bool) -> bool:
        if self.max_pinned_bytes is None:
            self.max_pinned_bytes = int(_PINNED_SHARE * free_bytes(torch.device("cpu")))
        stack, _ = name.split(".")
        evictable = [other for other in list(self._pinned) if is_hot and not other.startswith(stack)]
        while self.pinned_bytes + _as_pinned(nbytes) > self.max_pinned_bytes:
            if not evictable:
                return False
            self._pinned.pop(evictable.pop(), None)
        return True

    @property
    def pinned_bytes(self) -> int:
        return sum(_as_pinned(pinned.layout.nbytes) for pinned in list(self._pinned.values()))


def _as_pinned(nbytes: int) -> int:
    """torch rounds a pinned block up to a power of two."""
    return 1 << (nbytes - 1).bit_length()


class ShardedLayers:
    """Each rank keeps an equal share of every layer's bytes. A layer is gathered while the one before it runs."""

    def __init__(self, source: WeightStream, name: str, layers: nn.ModuleList, ranks: Ranks) -> None:
        self.ranks = ranks
        self.layouts = [_FlatLayout(layer) for layer in layers]  # A ConvRot checkpoint may quantize only some.
        self.shares: list[Tensor] = []
        for index, (layer, layout) in enumerate(zip(layers, self.layouts, strict=True)):
            share_bytes = math.ceil(layout.nbytes / ranks.size)
            start = ranks.rank * share_bytes
            whole = torch.zeros(share_bytes * ranks.size, dtype=torch.uint8)
            layout.write(layer, source.mapped(f"{name}.{index}", layer), whole)
            self.shares.append(whole[start : start + share_bytes].to(ranks.device, copy=True))

    def filled(self, layers: nn.ModuleList) -> Iterator[nn.Module]:
        coming = self.ranks.all_gather(self.shares[0])
        for index, (layer, layout) in enumerate(zip(layers, self.layouts, strict=True)):
            whole = coming.result().flatten()
            if index + 1 < len(layers):
                coming = self.ranks.all_gather(self.shares[index + 1])
            yield _with_weights(layer, layout.views(layer, whole), whole.device)


def keeping_meta(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps the conversion of `.to()`, so that a meta tensor takes the new dtype but stays on the meta device."""

    def convert_unless_meta(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return convert(tensor)
        new_dtype = convert(torch.empty(0, dtype=tensor.dtype)).dtype
        return tensor.to(new_dtype)

    return convert_unless_meta
