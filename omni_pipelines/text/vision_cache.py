"""A pipeline's vision tower, which is loaded at first use and runs only for media whose K/V is not cached."""

import threading
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from omni_models.vision.source import VisionSource
from omni_models.vision.spec import VisionSpec
from omni_models.vision.tower import VisionTower
from omni_pipelines.text.layout import Span


class VisionEncoderCache:
    def __init__(self, source: VisionSource | None) -> None:
        self.source = source
        self._loading = threading.Lock()
        self._towers: dict[tuple[torch.device, torch.dtype], VisionTower] = {}  # at most one
        self._features: dict[tuple[Hashable, bytes], Tensor] = {}  # by cache salt and digest

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.source,)

    @property
    def spec(self) -> VisionSpec | None:
        return None if self.source is None else self.source.spec

    def tower(self, device: torch.device, dtype: torch.dtype) -> VisionTower:
        assert self.source is not None
        with self._loading:
            if (device, dtype) not in self._towers:
                self.unload()
                self._towers = {(device, dtype): self.source.load(device, dtype)}
            return self._towers[device, dtype]

    def unload(self) -> None:
        self._towers = {}
        self.forget_features()

    def forget_features(self) -> None:
        self._features = {}

    def features(self, spans: Iterable[tuple[Hashable, Span]], device: torch.device, dtype: torch.dtype) -> Tensor:
        """[levels, tokens, width] for one forward pass. Each span comes with its request's cache salt.

        What a forward pass uses is kept for the next, which may go on in that image.
        """
        earlier, used, parts = self._features, {}, []
        for salt, span in spans:
            key = (salt, span.media.digest)
            if key in earlier:
                used[key] = earlier[key]
            elif key not in used:
                used[key] = self.tower(device, dtype)(span.media.frames, span.media.processing).to(dtype)
            parts.append(used[key].narrow(1, span.first_row, span.end - span.start))
        self._features = used
        return torch.cat(parts, 1)
