"""Positions on the time, height and width axes, and their RoPE tables.

Media positions start past 15,000, where half precision cannot tell neighbours apart. So everything here is float32,
uses no op that autocast lowers, and is kept in no buffer that `.to()` could round.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.inputs import Geometry
from omni_models.decoder import Rope


def token_grid(config: Cosmos3Config, geometry: Geometry) -> tuple[int, int, int]:
    patch = config.latent_patch_size if geometry.kind == "vision" else 1
    frames, height, width = geometry.grid
    return frames, math.ceil(height / patch), math.ceil(width / patch)


def text_rope(config: Cosmos3Config, start: int, end: int, device: torch.device) -> Rope:
    return _tables(config, torch.arange(start, end, dtype=torch.float32)[:, None].expand(-1, 3), device)


def media_rope(
    config: Cosmos3Config, text_lengths: Sequence[int], segments: Sequence[Geometry], device: torch.device
) -> Rope:
    """Sample after sample. A sample's segments all start at the same time: they play together."""
    starts = torch.tensor(text_lengths, dtype=torch.float32) + config.unified_3d_mrope_temporal_modality_margin
    shifted_axes = torch.tensor([True] + [not config.unified_3d_mrope_reset_spatial_ids] * 2)
    offsets = torch.cat([_offsets(config, geometry) for geometry in segments])
    return _tables(config, (offsets + starts[:, None, None] * shifted_axes).flatten(0, 1), device)


def _offsets(config: Cosmos3Config, geometry: Geometry) -> Tensor:
    times, rows, columns = (torch.arange(size, dtype=torch.float32) for size in token_grid(config, geometry))
    if geometry.kind == "action":
        times += 1  # an action sits at the frame it leads to
    if config.enable_fps_modulation and len(times) > 1:
        times = times / geometry.rate * (config.base_fps / geometry.stride)
    return torch.cartesian_prod(times, rows, columns)  # [tokens, 3]


def _tables(config: Cosmos3Config, positions: Tensor, device: torch.device) -> Rope:
    pairs = torch.arange(config.head_dim // 2)
    frequencies = 1 / config.rope_theta ** (2 * pairs.float() / config.head_dim)
    # Pairs take the axes in turn. Once height or width has had its share, time takes its place.
    axes = (pairs % 3) * (pairs // 3 < torch.tensor(config.rope_axes_dim)[pairs % 3])
    angles = positions.to(device)[:, axes.to(device)] * frequencies.to(device)
    return Rope(angles.cos(), angles.sin())
