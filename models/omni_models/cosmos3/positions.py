"""Where text and media tokens lie on the time, height and width axes, and their RoPE tables."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.inputs import Geometry
from omni_models.layers.rope import Rope, build_rope, interleaved_axes, rope_frequencies


def token_grid(config: Cosmos3Config, geometry: Geometry) -> tuple[int, int, int]:
    patch = config.latent_patch_size if geometry.kind == "vision" else 1
    frames, height, width = geometry.grid
    return frames, math.ceil(height / patch), math.ceil(width / patch)


def text_rope(config: Cosmos3Config, start: int, end: int, device: torch.device) -> Rope:
    """A text token has the same position on all three axes."""
    positions = torch.arange(start, end, dtype=torch.float32)
    return _tables(config, positions[:, None].expand(-1, 3), device)


def media_rope(
    config: Cosmos3Config, text_lengths: Sequence[int], segments: Sequence[Geometry], device: torch.device
) -> Rope:
    """The tables of one sample after another. A sample's segments play together, so all count from the same time."""
    starts = torch.tensor(text_lengths, dtype=torch.float32) + config.unified_3d_mrope_temporal_modality_margin
    shifts_space = not config.unified_3d_mrope_reset_spatial_ids
    origins = starts[:, None] * torch.tensor([True, shifts_space, shifts_space])  # [samples, 3]
    offsets = torch.cat([_offsets(config, geometry) for geometry in segments])  # [tokens, 3]
    return _tables(config, (origins[:, None] + offsets).flatten(0, 1), device)


def _offsets(config: Cosmos3Config, geometry: Geometry) -> Tensor:
    times, rows, columns = (torch.arange(size, dtype=torch.float32) for size in token_grid(config, geometry))
    times += geometry.first_frame
    if config.enable_fps_modulation and (len(times) > 1 or config.is_causal):  # A causal pass may have any one frame.
        times = times / geometry.rate * (config.base_fps / geometry.stride)
    return torch.cartesian_prod(times, rows, columns)


def _tables(config: Cosmos3Config, positions: Tensor, device: torch.device) -> Rope:
    frequencies = rope_frequencies(config.head_dim, config.rope_theta)
    axes = interleaved_axes(len(frequencies), config.rope_axes_dim)
    return build_rope(send(positions, device), send(frequencies, device), send(axes, device))
