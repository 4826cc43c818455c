"""Scenes as the transformer sees them: normalized latents, cut into patches."""

import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from mini.scenes import Scene, draw
from omni_models.vae.wan_layers import encode_frame

GRID = 8  # patches along a side
CELLS = torch.cartesian_prod(torch.arange(GRID), torch.arange(GRID))  # each patch's row and column


@torch.no_grad()
def encode(vae: AutoencoderKLWan, scenes: list[Scene]) -> Tensor:
    """[scenes, rows, columns, channels]"""
    latents = encode_frame(vae, torch.stack([draw(scene) for scene in scenes]) * 2 - 1).movedim(1, -1)
    return (latents - torch.tensor(vae.config.latents_mean)) / torch.tensor(vae.config.latents_std)


def patchify(latents: Tensor) -> Tensor:
    """[..., rows, columns, channels] to [..., patches, patch]."""
    blocks = latents.unflatten(-2, (GRID, 2)).unflatten(-4, (GRID, 2)).transpose(-4, -3)
    return blocks.flatten(-3).flatten(-3, -2)
