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
    """Decodes one frame of downscaled latents, which works for any VAE and any size."""

    def __init__(self, vae: AutoencoderKLWan) -> None:
        self.vae = vae
        self.due = time.monotonic() + INTERVAL

    def __call__(self, latents: Tensor) -> list[Image.Image] | None:
        """[batch, channels, frames, height, width] to an image for each sample, or None if it is too soon."""
        started = time.monotonic()
        if started < self.due:
            return None
        # If the VAE compresses time, only the first latent frame can be decoded on its own.
        index = latents.shape[2] // 2 if self.vae.config.scale_factor_temporal == 1 else 0
        frame = latents[:, :, index]  # [batch, channels, height, width]
        height, width = frame.shape[2:]
        shrink = min(1, _LONGEST_SIDE / max(height, width))
        size = (max(1, round(height * shrink)), max(1, round(width * shrink)))
        small = F.adaptive_avg_pool2d(frame, size).nan_to_num()
        pixels = decode_images(self.vae, small[:, :, None])
        images = to_output(pixels * 0.5 + 0.5, "pil")

        elapsed = time.monotonic() - started
        self.due = started + max(INTERVAL, elapsed / _SHARE)
        return images
