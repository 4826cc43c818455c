"""Between pixels and the transformer's normalized latents, through diffusers' Wan VAE.

The stock module keeps a video's convolution state on itself. Nothing here does, so threads can share one VAE.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d, WanEncoder3d
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_kernels import is_emulated
from omni_kernels.transfer import send
from omni_models.runtime.memory import free_bytes, is_out_of_memory
from omni_models.vae import wan_memory
from omni_models.vae.wan_layers import WanPass, decode_frame
from omni_models.vae.wan_tiles import decode_in_tiles

_OWN_METHODS = threading.Lock()  # diffusers' `encode` and `decode` keep their state on the VAE.


def _statistics(vae: AutoencoderKLWan, like: Tensor) -> tuple[Tensor, Tensor]:
    mean, std = send(torch.tensor([vae.config.latents_mean, vae.config.latents_std], dtype=like.dtype), like.device)
    return mean.view(-1, 1, 1, 1), 1 / std.view(-1, 1, 1, 1)


def _normalize(vae: AutoencoderKLWan, raw: Tensor) -> Tensor:
    mean, inverse_std = _statistics(vae, raw)
    return ((raw - mean) * inverse_std).float()


def _denormalize(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    mean, inverse_std = _statistics(vae, latents)
    return latents / inverse_std + mean


def _plain_weight(vae: AutoencoderKLWan) -> Tensor:
    """It has the VAE's device and dtype even under layerwise casting. diffusers' properties walk all modules."""
    return vae.decoder.norm_out.gamma


def _needs_own_methods(vae: AutoencoderKLWan) -> bool:
    """Whether the user has changed how the VAE computes. Our path reads only its weights, and would miss that."""
    methods = ("encode", "decode", "_encode", "_decode")
    has_other_methods = any(
        getattr(getattr(vae, name), "__func__", None) is not getattr(AutoencoderKLWan, name) for name in methods
    )
    has_other_halves = (type(vae.encoder), type(vae.decoder)) != (WanEncoder3d, WanDecoder3d)
    return vae.use_tiling or has_other_methods or has_other_halves


def _own_decode(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    with _OWN_METHODS:
        return _as_pixels(vae.decode(_denormalize(vae, latents.to(vae.device, vae.dtype))).sample)


def _fast(vae: AutoencoderKLWan) -> AutoencoderKLWan:
    """The VAE, or a copy of it in the dtype to compute in."""
    # Where half precision is emulated, a float32 copy pays for itself within one image.
    plain = _plain_weight(vae)
    dtype = torch.float32 if is_emulated(plain.dtype, plain.device) else plain.dtype
    if all(weight.dtype == dtype for weight in vae.parameters()):
        return vae
    own = copy.deepcopy(vae)
    for module in own.modules():  # Layerwise casting's hooks convert a weight for `forward`, but we read it directly.
        vars(module).pop("forward", None)
        vars(module).pop("_diffusers_hook", None)
    return own.type(dtype)


def _as_pixels(decoded: Tensor) -> Tensor:
    if not decoded.isfinite().all():
        raise FloatingPointError("The VAE gave NaN or infinite pixels. If the dtype is float16, try bfloat16.")
    return decoded.float().clamp(-1, 1)


def _pixels_per_frame(vae: AutoencoderKLWan, latents: Tensor) -> int:
    return latents.shape[-2:].numel() * vae.config.scale_factor_spatial**2


def images_per_pass(vae: AutoencoderKLWan, latents: Tensor) -> int:
    return 1 if vae.use_slicing else wan_memory.images_per_pass(_pixels_per_frame(vae, latents))


@apply_forward_hook
@torch.no_grad()
def decode_images(vae: AutoencoderKLWan, latents: Tensor, *, tiled: bool = False) -> Tensor:
    """[batch, channels, 1, h, w] to float32 [batch, 3, height, width] in -1..1."""
    if _needs_own_methods(vae):
        return torch.cat([_own_decode(vae, image)[:, :, 0] for image in latents.split(1)])
    return torch.cat(list(_tiled_if_need_be(_image_groups, _fast(vae), latents, is_video=False, tiled=tiled)))


@apply_forward_hook
@torch.no_grad()
def decode_video(vae: AutoencoderKLWan, latents: Tensor, *, tiled: bool = False) -> Iterator[Tensor]:
    """One sample's [channels, frames, h, w] to float32 chunks of [frames, 3, height, width] in -1..1.

    Memory does not grow with the video, except in tiles or through the VAE's own `decode`.
    """
    if latents.shape[1] == 1:
        yield decode_images(vae, latents[None], tiled=tiled)
    elif _needs_own_methods(vae):
        yield _own_decode(vae, latents[None])[0].transpose(0, 1)
    else:
        yield from _tiled_if_need_be(_video_chunks, _fast(vae), latents[None], is_video=True, tiled=tiled)


def _tiled_if_need_be(
    decode: Callable[[AutoencoderKLWan, Tensor], Iterator[Tensor]],
    vae: AutoencoderKLWan,
    latents: Tensor,
    *,
    is_video: bool,
    tiled: bool,
) -> Iterator[Tensor]:
    """If memory is short or runs out, the remaining images are decoded in tiles, so the denoising is not lost."""
    raw = _denormalize(vae, latents.to(_plain_weight(vae)))
    height, width = (side * vae.config.scale_factor_spatial for side in raw.shape[-2:])
    frames = 1 + (raw.shape[2] - 1) * vae.config.scale_factor_temporal
    needed = wan_memory.decode_bytes(vae.config, height, width, frames, raw.itemsize)
    delivered = 0
    if not tiled and needed <= free_bytes(raw.device):
        try:
            for images in decode(vae, raw):
                yield images
                delivered += len(images)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise

    # The retry is outside the handler, whose traceback holds the tensors of the failed attempt.
    if not tiled:
        warnings.warn("The decode would not fit in memory, so it is tiled, which takes longer.", stacklevel=2)
    if is_video:
        chunks = decode_in_tiles(vae, raw[0])[delivered:].split(1)
    else:
        chunks = tuple(decode_in_tiles(vae, image) for image in raw[delivered:])
    for chunk in chunks:
        yield _as_pixels(chunk.to(raw.device))


def _image_groups(vae: AutoencoderKLWan, raw: Tensor) -> Iterator[Tensor]:
    for group in raw.split(images_per_pass(vae, raw)):
        yield _as_pixels(decode_frame(vae, group[:, :, 0]))


def _video_chunks(vae: AutoencoderKLWan, raw: Tensor) -> Iterator[Tensor]:
    wan_pass = WanPass(vae)
    chunks = raw.split(wan_memory.steps_per_pass(vae.config, _pixels_per_frame(vae, raw)), 2)
    for chunk in chunks:
        pixels = wan_pass.decode(chunk, last=chunk is chunks[-1])
        yield _as_pixels(pixels[0].transpose(0, 1))


@apply_forward_hook
@torch.no_grad()
def encode_video(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """[batch, 3, frames, height, width] in -1..1, on any device, to float32 [batch, channels, latent frames, h, w].

    The VAE is causal, so the start of a video encodes to the start of its latents. Frames past the last whole step
    in time are left out.
    """
    if _needs_own_methods(vae):
        with _OWN_METHODS:
            raw = vae.encode(pixels.to(vae.device, vae.dtype)).latent_dist.mode()
    else:
        vae = _fast(vae)
        stride, weight = vae.config.scale_factor_temporal, vae.quant_conv.weight
        frames = 1 + (pixels.shape[2] - 1) // stride * stride
        chunk_frames = stride * wan_memory.steps_per_pass(vae.config, len(pixels) * pixels.shape[-2:].numel())
        chunks = pixels[:, :, :frames].tensor_split(list(range(1, frames, chunk_frames)), 2)
        wan_pass = WanPass(vae)
        raw = torch.cat([wan_pass.encode(chunk.to(weight), last=chunk is chunks[-1]) for chunk in chunks], 2)
    return _normalize(vae, raw)


@apply_forward_hook
@torch.no_grad()
def decode_chunk(vae: AutoencoderKLWan, latents: Tensor, earlier: WanPass | None) -> tuple[Tensor, WanPass]:
    """The next [1, channels, frames, h, w] of a video to float32 [frames, 3, height, width] in -1..1.

    Also returns the `earlier` of the chunk after it. The one that was given stays as it is.
    """
    wan_pass = _going_on_from(vae, earlier)
    raw = _denormalize(vae, latents.to(_plain_weight(wan_pass.vae)))
    parts = raw.split(wan_memory.steps_per_pass(vae.config, _pixels_per_frame(vae, raw)), 2)
    pixels = torch.cat([wan_pass.decode(part, last=False)[0] for part in parts], 1)
    return _as_pixels(pixels.transpose(0, 1)), wan_pass.fork()  # A fork leaves the laid-out weights behind.


@apply_forward_hook
@torch.no_grad()
def encode_chunk(vae: AutoencoderKLWan, pixels: Tensor, earlier: WanPass | None) -> tuple[Tensor, WanPass]:
    """The reverse of `decode_chunk`, from [1, 3, frames, height, width]. The first chunk is one frame."""
    wan_pass = _going_on_from(vae, earlier)
    raw = wan_pass.encode(pixels.to(_plain_weight(wan_pass.vae)), last=False)
    return _normalize(vae, raw), wan_pass.fork()


def _going_on_from(vae: AutoencoderKLWan, earlier: WanPass | None) -> WanPass:
    if _needs_own_methods(vae):
        raise ValueError("A VAE with tiling or replaced methods cannot take a video a chunk at a time, as worlds do.")
    return WanPass(_fast(vae)) if earlier is None else earlier.fork()
