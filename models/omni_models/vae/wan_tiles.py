"""Decodes in tiles, with the pixels of a whole decode.

The attention block sees the whole frame, so the layers up to it run whole. They work at the latents' small size. All
later layers are local, so a tile of their output needs only a window of their input: the tile, and a margin as wide as
their reach. The margin is cut back after each stage, which leaves little of it in the large, costly ones.
"""

from collections.abc import Sequence
from itertools import product

import torch
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from torch import Tensor, nn

from omni_models.vae.wan_layers import WanPass

TILE_SIDE = 256  # in pixels


def decode_in_tiles(vae: AutoencoderKLWan, latents: Tensor) -> Tensor:
    """Raw latents [channels, latent frames, h, w] to pixels [frames, 3, height, width] on the host, not clamped."""
    decoder, patch_size = vae.decoder, vae.config.patch_size or 1
    stages = [[block] for block in decoder.up_blocks] + [[decoder.norm_out, decoder.nonlinearity, decoder.conv_out]]
    features = _attended(vae, latents)

    latent_frames, latent_height, latent_width = latents.shape[1:]
    frames = 1 + (latent_frames - 1) * vae.config.scale_factor_temporal
    scale = vae.config.scale_factor_spatial // patch_size
    shape = (frames, latent_height * scale, latent_width * scale, decoder.conv_out.out_channels)
    patches = torch.empty(shape, dtype=latents.dtype, device="cpu")

    side = TILE_SIDE // patch_size
    for rows, columns in product(_windows(stages, latent_height, side), _windows(stages, latent_width, side)):
        tile = _decode_tile(vae, stages, features, rows, columns)
        patches[:, _within(rows[-1]), _within(columns[-1])] = tile
    return wan.unpatchify(patches.movedim(-1, 0)[None], patch_size)[0].transpose(0, 1)


def _attended(vae: AutoencoderKLWan, latents: Tensor) -> list[Tensor]:
    """Each latent frame after the attention block, as [1, 1, h, w, channels]."""
    layers = [vae.post_quant_conv, vae.decoder.conv_in, vae.decoder.mid_block]
    wan_pass = WanPass(vae)
    frames = latents[None].movedim(1, -1).split(1, 1)
    return [wan_pass.run(layers, frame.contiguous(), last=frame is frames[-1]) for frame in frames]


def _decode_tile(
    vae: AutoencoderKLWan,
    stages: list[list[nn.Module]],
    features: Sequence[Tensor],
    rows: Sequence[range],
    columns: Sequence[range],
) -> Tensor:
    """[frames, rows, columns, channels] on the host. `rows` and `columns` are from `_windows`."""
    passes = [WanPass(vae) for _ in stages]
    chunks = []
    for frame in features:
        x = frame[:, :, _within(rows[0]), _within(columns[0])]
        for index, (wan_pass, layers) in enumerate(zip(passes, stages, strict=True)):
            x = wan_pass.run(layers, x.contiguous(), last=frame is features[-1])
            scale = _scale(layers)
            kept_rows = _within(rows[index + 1], origin=rows[index].start * scale)
            kept_columns = _within(columns[index + 1], origin=columns[index].start * scale)
            x = x[:, :, kept_rows, kept_columns]
        chunks.append(x[0].cpu())
    return torch.cat(chunks)


def _windows(stages: list[list[nn.Module]], latent_size: int, side: int) -> list[list[range]]:
    """For each tile along one axis, the window that each stage reads, and last the tile itself."""
    sizes = [latent_size]
    for layers in stages:
        sizes.append(sizes[-1] * _scale(layers))

    tiles = []
    for start in range(0, sizes[-1], side):
        windows = [range(start, min(start + side, sizes[-1]))]
        for layers, size in zip(reversed(stages), reversed(sizes[:-1]), strict=True):
            first = windows[0][0] // _scale(layers) - _reach(layers)
            last = windows[0][-1] // _scale(layers) + _reach(layers)
            windows.insert(0, range(max(first, 0), min(last + 1, size)))
        tiles.append(windows)
    return tiles


def _modules(layers: list[nn.Module]) -> list[nn.Module]:
    return [module for layer in layers for module in layer.modules()]


def _scale(layers: list[nn.Module]) -> int:
    return 2 if any(isinstance(module, wan.WanResample) for module in _modules(layers)) else 1


def _reach(layers: list[nn.Module]) -> int:
    """How far the convolutions look to each side, in pixels of the stage's input."""
    convolutions = [module for module in _modules(layers) if isinstance(module, nn.Conv2d | nn.Conv3d)]
    return sum(convolution.kernel_size[-1] // 2 for convolution in convolutions)


def _within(window: range, origin: int = 0) -> slice:
    return slice(window.start - origin, window.stop - origin)
