"""Where text K/V lives between calls."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple, Protocol

from omni_models.cosmos3.inputs import Layers, Text


class TextKey(NamedTuple):
    weights: Hashable  # the text tower's fingerprint, with dtype and device
    text: Text


class TextStore(Protocol):
    """The session manager decides what goes and holds the lock, so a store only keeps things and their order."""

    nbytes: int

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[TextKey]: ...

    def get(self, key: TextKey) -> Layers | None: ...

    def put(self, key: TextKey, layers: Layers) -> None: ...

    def evict(self, keep: Container[TextKey]) -> bool:
        """Drop the least recently used text that is not in `keep`. False if there is none."""


class ContiguousTextStore:
    """A tensor for each text and layer, on the device that computed it."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._texts: OrderedDict[TextKey, Layers] = OrderedDict()

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[TextKey]:
        return iter(self._texts)

    def get(self, key: TextKey) -> Layers | None:
        if key in self._texts:
            self._texts.move_to_end(key)
        return self._texts.get(key)

    def put(self, key: TextKey, layers: Layers) -> None:
        if self.get(key) is None:
            self._texts[key] = layers
            self.nbytes += _size(layers)

    def evict(self, keep: Container[TextKey]) -> bool:
        key = next((key for key in self._texts if key not in keep), None)
        if key is not None:
            self.nbytes -= _size(self._texts.pop(key))
        return key is not None


def _size(layers: Layers) -> int:
    return sum(k.nbytes + v.nbytes for k, v in layers)
