"""Between pixels and the transformer's normalized latents, through diffusers' Wan VAE.

The stock module keeps a video's convolution state on itself. Nothing here does, so threads can share one VAE.
"""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d, WanEncoder3d
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from omni_kernels import is_emulated
from omni_kernels.transfer import send
from omni_models.runtime.memory import free_bytes, is_out_of_memory
from omni_models.vae.wan_layers import WanPass, decode_frame
from omni_models.vae.wan_tiles import TILE_SIDE, decode_in_tiles

_PIXELS_PER_PASS = 2**18  # Small images, or a small video's frames, share a pass. More would only cost memory.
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


def decode_bytes(config: Mapping[str, Any], pixels: int, itemsize: int, *, is_video: bool) -> int:
    """An estimate of the decoder's working memory, in tensors of its last stage.

    An image's peak is 14 of them, and a video's, with its frames and history, is 85. The rest is for cuDNN's workspace.
    """
    width = config.get("decoder_base_dim") or config["base_dim"]
    return (100 if is_video else 20) * pixels // (config.get("patch_size") or 1) ** 2 * width * itemsize


def tiled_decode_bytes(config: Mapping[str, Any], pixels: int, frames: int, itemsize: int) -> int:
    """The same for a decode in tiles: a tile with its margins, and the whole video after the attention block."""
    tile = decode_bytes(config, min(pixels, 2 * TILE_SIDE**2), itemsize, is_video=frames > 1)
    latent_frames = 1 + (frames - 1) // config["scale_factor_temporal"]
    width = (config.get("decoder_base_dim") or config["base_dim"]) * config["dim_mult"][-1]
    latent_pixels = pixels // config["scale_factor_spatial"] ** 2
    return tile + latent_frames * latent_pixels * width * itemsize


def laid_out_bytes(vae: AutoencoderKLWan, itemsize: int) -> int:
    """A GPU also keeps the decoder's weights in a second layout while it decodes a video."""
    return itemsize * sum(weight.numel() for weight in vae.decoder.parameters())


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
    return 1 if vae.use_slicing else max(1, _PIXELS_PER_PASS // _pixels_per_frame(vae, latents))


def _steps_per_chunk(vae: AutoencoderKLWan, pixels_per_frame: int) -> int:
    """How many latent frames of a video share a pass."""
    return max(1, _PIXELS_PER_PASS // (pixels_per_frame * vae.config.scale_factor_temporal))


@apply_forward_hook
@torch.no_grad()
def decode_images(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """[batch, channels, 1, h, w] to float32 [batch, 3, height, width] in -1..1."""
    if _needs_own_methods(vae):
        return torch.cat([_own_decode(vae, image)[:, :, 0] for image in latents.split(1)])
    return torch.cat(list(_tiled_if_need_be(_image_groups, _fast(vae), latents, is_video=False)))


@apply_forward_hook
@torch.no_grad()
def decode_video(vae: AutoencoderKLWan, latents: Tensor) -> Iterator[Tensor]:
    """One sample's [channels, frames, h, w] to float32 chunks of [frames, 3, height, width] in -1..1.

    Memory does not grow with the video, except in tiles or through the VAE's own `decode`.
    """
    if latents.shape[1] == 1:
        yield decode_images(vae, latents[None])
    elif _needs_own_methods(vae):
        yield _own_decode(vae, latents[None])[0].transpose(0, 1)
    else:
        yield from _tiled_if_need_be(_video_chunks, _fast(vae), latents[None], is_video=True)


def _tiled_if_need_be(
    decode: Callable[[AutoencoderKLWan, Tensor], Iterator[Tensor]],
    vae: AutoencoderKLWan,
    latents: Tensor,
    *,
    is_video: bool,
) -> Iterator[Tensor]:
    """If memory is short or runs out, the remaining images are decoded in tiles, so the denoising is not lost."""
    raw = _denormalize(vae, latents.to(_plain_weight(vae)))
    needed = decode_bytes(vae.config, _pixels_per_frame(vae, latents), raw.itemsize, is_video=is_video)
    if is_video and not raw.is_cpu:
        needed += laid_out_bytes(vae, raw.itemsize)
    delivered = 0
    if needed <= free_bytes(raw.device):
        try:
            for images in decode(vae, raw):
                yield images
                delivered += len(images)
            return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise

    # The retry is outside the handler, whose traceback holds the tensors of the failed attempt.
    warnings.warn("The decode would not fit in memory, so it is tiled, which takes longer.", stacklevel=2)
    if is_video:
        chunks = decode_in_tiles(vae, raw[0])[delivered:].split(vae.config.scale_factor_temporal)
    else:
        chunks = tuple(decode_in_tiles(vae, image) for image in raw[delivered:])
    for chunk in chunks:
        yield _as_pixels(chunk.to(raw.device))


def _image_groups(vae: AutoencoderKLWan, raw: Tensor) -> Iterator[Tensor]:
    for group in raw.split(images_per_pass(vae, raw)):
        yield _as_pixels(decode_frame(vae, group[:, :, 0]))


def _video_chunks(vae: AutoencoderKLWan, raw: Tensor) -> Iterator[Tensor]:
    wan_pass = WanPass(vae)
    chunks = raw.split(_steps_per_chunk(vae, _pixels_per_frame(vae, raw)), 2)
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
        chunk_frames = stride * _steps_per_chunk(vae, len(pixels) * pixels.shape[-2:].numel())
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
    parts = raw.split(_steps_per_chunk(vae, _pixels_per_frame(vae, raw)), 2)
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
