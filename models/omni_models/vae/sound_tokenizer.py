"""diffusers' sound tokenizer, left in its file until a call wants audio. Images and silent videos never read it."""

import threading
from collections.abc import Callable
from typing import Any, Self

import diffusers
import torch
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

_LOADING = threading.Lock()


class Cosmos3AVAEAudioTokenizer(diffusers.Cosmos3AVAEAudioTokenizer):
    """It keeps the stock name, because that is written into saved checkpoints."""

    _placement: Tensor | None = None  # While loading is deferred, an empty tensor follows `.to()` for the weights.

    def defer_loading(self) -> Self:
        """The weights stay in their memory map. Moves and changes of dtype take effect at first use."""
        self._placement = torch.empty(0, dtype=self.dtype, device=self.device)
        return self

    @property
    def is_deferred(self) -> bool:
        return self._placement is not None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with _LOADING:
            if self._placement is None:
                return super()._apply(fn, recurse)
            self._placement = fn(self._placement)
            return self

    @torch.inference_mode(False)
    def _load(self) -> None:
        with _LOADING:
            if (placement := self._placement) is not None:
                super()._apply(lambda x: x.to(placement) if x.is_floating_point() else x.to(placement.device))
                self._placement = None

    @property
    def device(self) -> torch.device:
        placement = self._placement
        return super().device if placement is None else placement.device

    @property
    def dtype(self) -> torch.dtype:
        placement = self._placement
        return super().dtype if placement is None else placement.dtype

    @apply_forward_hook
    def encode(self, *args: Any, **kwargs: Any) -> Any:
        self._load()
        return super().encode(*args, **kwargs)

    @apply_forward_hook
    def decode(self, latents: Tensor) -> Tensor:
        self._load()
        return super().decode(latents)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self._load()
        super().save_pretrained(*args, **kwargs)
