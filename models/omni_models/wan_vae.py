"""Between pixels and the transformer's normalized latents, through diffusers' Wan VAE.

The stock module keeps a clip's convolution state on itself. Nothing here does, so threads can share one VAE.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_kernels import is_emulated
from omni_models.memory import free_bytes
from omni_models.wan_frame import decode_frame, encode_frame

_PIXELS_PER_PASS = 2**18  # small images share a pass; more would only cost memory


def _statistics(vae: AutoencoderKLWan, device: torch.device) -> tuple[Tensor, Tensor]:
    mean, std = torch.tensor([vae.config.latents_mean, vae.config.latents_std], dtype=vae.dtype, device=device)
    return mean.view(-1, 1, 1, 1), 1 / std.view(-1, 1, 1, 1)


def _denormalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    mean, inverse_std = _statistics(vae, vae.device)
    return latents.to(mean) / inverse_std + mean


def decode_bytes(config: Mapping[str, Any], pixels: int, itemsize: int, *, clip: bool) -> int:
    """An estimate of the decoder's working memory, in tensors of its last stage. A clip adds frames and history."""
    width = config.get("decoder_base_dim") or config["base_dim"]
    return (80 if clip else 10) * pixels // (config.get("patch_size") or 1) ** 2 * width * itemsize


def _fast(vae: AutoencoderKLWan) -> AutoencoderKLWan:
    """Where half precision is emulated, a float32 copy pays for itself within one picture."""
    return copy.deepcopy(vae).float() if is_emulated(vae.dtype, vae.device) else vae


def _fitting(vae: AutoencoderKLWan, latents: Tensor, *, clip: bool) -> AutoencoderKLWan:
    """For this decode alone, with tiling on if it would not fit otherwise."""
    vae, pixels = _fast(vae), latents.shape[-2:].numel() * vae.config.scale_factor_spatial**2
    if not vae.use_tiling and decode_bytes(vae.config, pixels, vae.dtype.itemsize, clip=clip) > free_bytes(vae.device):
        warnings.warn("The decode would not fit in memory, so it is tiled, which changes it slightly.", stacklevel=2)
        vae = copy.copy(vae)
        vae.enable_tiling()
    return vae


@apply_forward_hook
@torch.no_grad()
def decode_images(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """[batch, channels, 1, h, w] to float32 [batch, 3, height, width] in -1..1."""
    vae = _fitting(vae, latents, clip=False)
    pixels = latents.shape[-2:].numel() * vae.config.scale_factor_spatial**2
    groups = _denormalize(vae, latents).split(1 if vae.use_slicing else max(1, _PIXELS_PER_PASS // pixels))
    if vae.use_tiling:
        return torch.cat([copy.copy(vae).decode(group).sample[:, :, 0] for group in groups]).float()
    return torch.cat([decode_frame(vae, group[:, :, 0]) for group in groups]).float().clamp_(-1, 1)


@apply_forward_hook
@torch.no_grad()
def decode_clip(vae: AutoencoderKLWan, latents: Tensor) -> Iterator[Tensor]:
    """One sample's [channels, frames, h, w] to float32 chunks of [frames, 3, height, width] in -1..1.

    Each latent frame gives a chunk, so memory does not grow with the clip. With tiling it is all one chunk.
    """
    if latents.shape[1] == 1:
        yield decode_images(vae, latents[None])
        return
    vae = _fitting(vae, latents, clip=True)
    raw = _denormalize(vae, latents[None])
    if vae.use_tiling:
        yield copy.copy(vae).decode(raw).sample[0].transpose(0, 1).float()
        return
    history = _no_history()
    for index, frame in enumerate(vae.post_quant_conv(raw).split(1, 2)):
        patches = vae.decoder(frame, feat_cache=history, feat_idx=[0], first_chunk=index == 0)
        yield wan.unpatchify(patches, vae.config.patch_size or 1)[0].transpose(0, 1).float().clamp(-1, 1)


@apply_forward_hook
@torch.no_grad()
def encode_clip(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """[batch, 3, frames, height, width] in -1..1, on any device, to float32 [batch, channels, latent frames, h, w].

    The VAE is causal, so the start of a clip encodes to the start of its latents. Frames past the last whole step
    in time are left out.
    """
    vae = _fast(vae)
    stride, weight = vae.config.scale_factor_temporal, vae.quant_conv.weight
    steps = (pixels.shape[2] - 1) // stride
    if vae.use_tiling:
        raw = copy.copy(vae).encode(pixels.to(weight)).latent_dist.mode()
    elif steps == 0:
        raw = encode_frame(vae, pixels[:, :, 0].to(weight))[:, :, None]
    else:
        history, encoded = _no_history(), []
        for chunk in pixels[:, :, : 1 + steps * stride].split([1] + [stride] * steps, 2):
            patches = wan.patchify(chunk.to(weight), vae.config.patch_size or 1)
            encoded.append(vae.encoder(patches, feat_cache=history, feat_idx=[0]))
        raw = vae.quant_conv(torch.cat(encoded, 2))[:, : vae.config.z_dim]
    mean, inverse_std = _statistics(vae, raw.device)
    return ((raw - mean) * inverse_std).float()


def _no_history() -> dict[int, Tensor | None]:
    """Where each causal convolution keeps its last frames between chunks."""
    return defaultdict(lambda: None)
