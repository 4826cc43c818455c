"""Previews of a render in progress, at a small share of its time."""

import time

import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from omni_pipelines import Cosmos3Pipeline

INTERVAL = 0.15  # seconds between previews, at least
_SHARE = 0.1  # of the render's time, at most
_LONGEST_SIDE = 20  # latents


class Previewer:
    """Decodes one frame of downscaled latents, which works for any VAE and any size."""

    def __init__(self, pipeline: Cosmos3Pipeline) -> None:
        self.pipeline = pipeline
        self.due = time.monotonic() + INTERVAL
        # A safety checker has to see a result before the visitor does. Under an offload, the VAE would take the
        # device from the transformer in the middle of a step.
        self.is_on = pipeline.safety_checker is None and not pipeline.is_offloaded

    def __call__(self, latents: Tensor | None) -> list[Image.Image] | None:
        """[batch, channels, frames, height, width] to an image for each sample, or None if no preview is due."""
        started = time.monotonic()
        if latents is None or not self.is_on or started < self.due:
            return None
        # If the VAE compresses time, only the first latent frame can be decoded on its own.
        index = latents.shape[2] // 2 if self.pipeline.checkpoint.temporal_stride == 1 else 0
        frame = latents[:, :, index]  # [batch, channels, height, width]
        height, width = frame.shape[2:]
        shrink = min(1, _LONGEST_SIDE / max(height, width))
        size = (max(1, round(height * shrink)), max(1, round(width * shrink)))
        small = F.adaptive_avg_pool2d(frame, size).nan_to_num()
        images = self.pipeline.decode(small[:, :, None]).images

        elapsed = time.monotonic() - started
        self.due = started + max(INTERVAL, elapsed / _SHARE)
        return images
