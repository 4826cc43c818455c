"""Between pixels and the transformer's normalized latents, through diffusers' Wan VAE.

The stock module keeps a clip's convolution state on itself. Nothing here does, so threads can share one VAE.
"""

import copy

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from omni_models.wan_frame import decode_frame

_PIXELS_PER_PASS = 2**18  # small images share a pass; more would only cost memory


def _statistics(vae: AutoencoderKLWan, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], dtype=vae.dtype, device=device)
    return mean.view(-1, 1, 1, 1), 1 / std.view(-1, 1, 1, 1)


def _denormalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    mean, inverse_std = _statistics(vae, latents.device)
    return latents.to(mean.dtype) / inverse_std + mean


@torch.no_grad()
def decode_images(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """[batch, channels, 1, h, w] to float32 [batch, 3, height, width] in -1..1."""
    pixels = latents.shape[-2:].numel() * vae.config.scale_factor_spatial**2
    groups = _denormalize(vae, latents).split(1 if vae.use_slicing else max(1, _PIXELS_PER_PASS // pixels))
    if vae.use_tiling:
        return torch.cat([copy.copy(vae).decode(group).sample[:, :, 0] for group in groups]).float()
    return torch.cat([decode_frame(vae, group[:, :, 0]) for group in groups]).float().clamp_(-1, 1)
