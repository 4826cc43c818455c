"""Calls that share their steps end together, so their small images go through the VAE as one batch too."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from omni_models.runtime.step_lock import StepLock
from omni_models.runtime.thread_state import thread_state
from omni_models.vae.wan import decode_images, images_per_pass


@dataclass(eq=False)
class _Decode:
    latents: Tensor
    batch_key: Hashable
    pixels: Tensor | None = None


class ImageDecoder:
    """It has a lock of its own, so that a finished image does not wait for a step of a long video."""

    def __init__(self) -> None:
        self._lock = StepLock()
        self._waiting: set[_Decode] = set()

    def __call__(self, vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
        """What `decode_images` returns. One caller decodes for all that wait with latents like its own."""
        if len(latents) >= images_per_pass(vae, latents):
            return decode_images(vae, latents)
        own = _Decode(latents, (vae, latents.shape[1:], thread_state(latents.device)))
        try:
            self._waiting.add(own)
            self._lock.wait_or_drive(partial(self._decode_with, vae, own), until=lambda: own.pixels is not None)
        finally:
            self._waiting.discard(own)
        assert own.pixels is not None
        return own.pixels

    def _decode_with(self, vae: AutoencoderKLWan, own: _Decode) -> None:
        batch = [one for one in self._waiting.copy() if one.pixels is None and one.batch_key == own.batch_key]
        try:
            pixels = decode_images(vae, torch.cat([one.latents for one in batch]))
        except Exception:
            if len(batch) == 1:
                raise
            for one in batch:  # Each tries again alone, so only a call that fails by itself gets an error.
                one.batch_key = object()
            return
        for one, images in zip(batch, pixels.split([len(one.latents) for one in batch]), strict=True):
            one.pixels = images.clone()  # A view would hold the other calls' images.
