"""Rotary position embeddings, on one axis for text and on three for media.

Cosmos3's media positions start past 15,000, where half precision cannot tell neighbours apart. So everything here is
float32, uses no op that autocast lowers, and is kept in no buffer that `.to()` could round.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    cos: Tensor  # float32 [tokens, head_dim / 2]
    sin: Tensor


def rope_frequencies(head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None) -> Tensor:
    """The frequency of each pair of channels, on the host. `scaling` is transformers' `rope_scaling`."""
    exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    frequencies = 1 / theta**exponents
    scaling = scaling or {}
    if scaling.get("rope_type") == "linear":
        return frequencies / scaling["factor"]
    if scaling.get("rope_type") == "llama3":
        # Slow pairs are stretched, fast ones are kept, and those in between are blended.
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept_share = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / scaling["factor"], frequencies, kept_share)
    return frequencies


def interleaved_axes(pairs: int, pairs_per_axis: Sequence[int]) -> Tensor:
    """The axis of each pair: time, height and width in turn. Once an axis has had its share, time takes its place."""
    rounds, axes = torch.arange(pairs) // 3, torch.arange(pairs) % 3
    has_share_left = rounds < torch.tensor(pairs_per_axis)[axes]
    return axes * has_share_left


def consecutive_axes(pairs_per_axis: Sequence[int]) -> Tensor:
    """The axis of each pair: a run for time, then one for height and one for width."""
    return torch.tensor([axis for axis, count in enumerate(pairs_per_axis) for _ in range(count)])


def build_rope(positions: Tensor, frequencies: Tensor, axes: Tensor | None = None) -> Rope:
    """`positions` is [tokens], or [tokens, 3] with the `axes` that each pair reads. All are on one device."""
    by_pair = positions[:, None] if axes is None else positions[:, axes]
    angles = by_pair * frequencies
    return Rope(angles.cos(), angles.sin())
