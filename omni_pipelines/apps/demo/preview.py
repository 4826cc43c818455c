"""Previews of a render in progress, at a small share of its time."""

import time

import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from PIL import Image
from torch import Tensor

from omni_models.vae.wan import decode_images
from omni_pipelines.media.pixels import to_output

INTERVAL = 0.15  # seconds between previews, at least
_SHARE = 0.1  # of the render's time, at most
_LONGEST_SIDE = 20  # latents


class Previewer:
    """Decodes one frame of shrunken latents, which works for any VAE and any size."""

    def __init__(self, vae: AutoencoderKLWan) -> None:
        self.vae, self.due = vae, time.monotonic() + INTERVAL

    def __call__(self, latents: Tensor) -> list[Image.Image] | None:
        """[batch, channels, frames, height, width] to a picture for each sample, or None if it is too soon."""
        if (started := time.monotonic()) < self.due:
            return None
        # Where the VAE compresses time, only the first latent frame stands for a picture on its own.
        frame = latents[:, :, latents.shape[2] // 2 if self.vae.config.scale_factor_temporal == 1 else 0]
        shrink = min(1, _LONGEST_SIDE / max(frame.shape[2:]))
        small = F.adaptive_avg_pool2d(frame, [max(1, round(side * shrink)) for side in frame.shape[2:]])  # type: ignore[arg-type]
        pictures = to_output(decode_images(self.vae, small[:, :, None]).nan_to_num() * 0.5 + 0.5, "pil")
        self.due = started + max(INTERVAL, (time.monotonic() - started) / _SHARE)
        return pictures
