"""One frame through a Wan VAE as 2-D convolutions.

A causal 3-D convolution pads a clip's first frame with two zero frames, so only its last time slice meets data.
These functions read the stock module's weights and keep nothing on it, so threads can share the VAE.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn

from omni_models.decoder import join

_CHANNELS_PER_PART = 256


@apply_forward_hook
def decode_frame(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Raw latents [batch, channels, h, w] to pixels [batch, 3, height, width], near -1..1 but not clamped."""
    decoder = vae.decoder
    layers = [vae.post_quant_conv, decoder.conv_in, decoder.mid_block, *decoder.up_blocks]
    x = _chain([*layers, decoder.norm_out, decoder.nonlinearity, decoder.conv_out], _channels_last(latents))
    # Wan orders a patch's pixels column first, torch row first.
    return F.pixel_shuffle(x.mT, vae.config.patch_size or 1).mT


@apply_forward_hook
def encode_frame(vae: AutoencoderKLWan, pixels: Tensor) -> Tensor:
    """Pixels [batch, 3, height, width] in -1..1 to the posterior's mean [batch, channels, h, w]."""
    encoder = vae.encoder
    x = _channels_last(F.pixel_unshuffle(pixels.mT, vae.config.patch_size or 1).mT)
    layers = [encoder.conv_in, *encoder.down_blocks, encoder.mid_block, encoder.norm_out, encoder.nonlinearity]
    return _chain([*layers, encoder.conv_out, vae.quant_conv], x)[:, : vae.config.z_dim]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _chain(layers: list[nn.Module | None], x: Tensor) -> Tensor:
    for layer in layers:
        if layer is not None:
            x = _apply(layer, x)
    return x


def _apply(layer: nn.Module, x: Tensor) -> Tensor:
    match layer:
        case wan.WanCausalConv3d():
            return _in_parts(_last_slice, layer, x)
        case wan.WanRMS_norm():
            return _normalize(x.movedim(1, -1), layer.gamma.flatten().to(x.dtype)).movedim(-1, 1)
        case nn.SiLU():  # always behind a norm, whose result nothing else holds
            return F.silu(x, inplace=True)
        case wan.WanResidualBlock():
            act = layer.nonlinearity
            branch = _chain([layer.norm1, act, layer.conv1, layer.norm2, act, layer.conv2], x)
            return branch.add_(_apply(layer.conv_shortcut, x))
        case wan.WanAttentionBlock():
            return _channels_last(layer(x.unsqueeze(2)).squeeze(2))
        case wan.WanMidBlock():
            first, second = layer.resnets
            return _chain([first, *layer.attentions, second], x)
        case wan.WanResample():  # the first frame skips the convolution over time
            return _in_parts(_upsample, layer.resample[1], x) if layer.mode.startswith("up") else layer.resample(x)
        case wan.WanResidualDownBlock():
            return _chain([*layer.resnets, layer.downsampler], x) + layer.avg_shortcut(x.unsqueeze(2)).squeeze(2)
        case wan.WanResidualUpBlock():
            branch = _chain([*layer.resnets, layer.upsampler], x)
            return branch if layer.avg_shortcut is None else branch.add_(_duplicate_up(layer.avg_shortcut, x))
        case wan.WanUpBlock():
            return _chain([*layer.resnets, *(layer.upsamplers or ())], x)
        case _:
            return layer(x)


def _normalize(x: Tensor, gain: Tensor) -> Tensor:
    """Over the last dimension. On a CPU `rms_norm` is not fused, and writes three tensors of this size."""
    if not x.is_cpu or x.dtype != torch.float32:
        return F.rms_norm(x, gain.shape, gain, 1e-24 / len(gain))
    return (x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp(min=1e-12)).mul_(gain * len(gain) ** 0.5)


def _in_parts(convolve: Callable[[Tensor, Tensor, Tensor], Tensor], conv: Any, x: Tensor) -> Tensor:
    """On a CPU, some output channels at a time: rearranging a large weight whole costs as much as using it."""
    size = _CHANNELS_PER_PART if x.is_cpu else conv.out_channels
    return join([convolve(x, *part) for part in zip(conv.weight.split(size), conv.bias.split(size), strict=True)], 1)


def _last_slice(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(x, _channels_last(weight[:, :, -1]), bias, padding=weight.shape[-1] // 2)


def _upsample(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Doubling each pixel and then a 3×3 convolution, with 4/9 of the products: each of four phases sees 2×2 pixels."""
    taps = weight.new_tensor([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]])  # [phase, pixel, those on it]
    sums = torch.einsum("pia,qjb->pqijab", taps, taps).reshape(16, 9)
    phases = (sums @ weight.flatten(2).mT).view(-1, 2, 2, weight.shape[1]).movedim(-1, 1)  # channels last
    doubled = F.pixel_shuffle(F.conv2d(x, phases, bias.repeat_interleave(4), padding=1), 2)
    return _channels_last(doubled[..., 1:-1, 1:-1])


def _duplicate_up(shortcut: wan.DupUp3D, x: Tensor) -> Tensor:
    """The shortcut repeats channels and spreads them over time and space; a first frame keeps the last time slot."""
    slots, side = torch.arange(shortcut.out_channels * shortcut.factor, device=x.device), shortcut.factor_s
    sources = slots.view(shortcut.out_channels, shortcut.factor_t, -1)[:, -1].flatten() // shortcut.repeats
    pixels = x.movedim(1, -1)
    return F.pixel_shuffle(pixels.gather(-1, sources.expand(*pixels.shape[:-1], -1)).movedim(-1, 1), side)
