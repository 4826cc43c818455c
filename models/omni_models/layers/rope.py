"""Rotary position embeddings, on one axis for text and on three for media.

Cosmos3's media positions start past 15,000, where half precision cannot tell neighbours apart. So everything here is
float32, uses no op that autocast lowers, and is kept in no buffer that `.to()` could round.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_models.layers.tensors import join


class Rope(NamedTuple):
    cos: Tensor  # float32 [tokens, pairs]. In partial RoPE there are fewer pairs than head_dim / 2.
    sin: Tensor


def join_ropes(ropes: Sequence[Rope]) -> Rope:
    return Rope(join([rope.cos for rope in ropes]), join([rope.sin for rope in ropes]))


def rope_frequencies(head_dim: int, theta: float, scaling: Mapping[str, Any] | None = None) -> Tensor:
    """The frequency of each pair of channels, on the host. `scaling` is transformers' `rope_scaling`."""
    exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    frequencies = 1 / theta**exponents
    scaling = scaling or {}
    kind = scaling.get("rope_type")
    if kind == "linear":
        return frequencies / scaling["factor"]
    if kind not in ("llama3", "yarn"):
        return frequencies
    # Slow pairs are stretched, fast ones are kept, and those in between are blended.
    if kind == "llama3":
        turns = frequencies * scaling["original_max_position_embeddings"] / (2 * math.pi)
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        kept_share = ((turns - low) / (high - low)).clamp(0, 1)
    else:
        kept_share = _yarn_kept_share(head_dim, theta, scaling)
    return torch.lerp(frequencies / scaling["factor"], frequencies, kept_share)


def _yarn_kept_share(head_dim: int, theta: float, scaling: Mapping[str, Any]) -> Tensor:
    """YaRN (arXiv:2309.00071) blends by the pair's index, from `beta_fast` to `beta_slow` turns in the old context."""

    def pair_that_makes(turns: float) -> float:
        return head_dim / 2 * math.log(scaling["original_max_position_embeddings"] / (2 * math.pi * turns), theta)

    first = pair_that_makes(scaling.get("beta_fast") or 32)
    last = pair_that_makes(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    pairs = torch.arange(head_dim // 2, device="cpu").float()
    return 1 - ((pairs - first) / (last - first or 0.001)).clamp(0, 1)


def rope_amplitude(scaling: Mapping[str, Any]) -> float:
    """YaRN lengthens queries and keys, so that attention stays as sharp over the longer context."""
    if scaling.get("rope_type") != "yarn":
        return 1.0
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    growth = 0.1 * math.log(max(scaling["factor"], 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


def interleaved_axes(pairs: int, pairs_per_axis: Sequence[int]) -> Tensor:
    """The axis of each pair: time, height and width in turn. Once an axis has had its share, time takes its place."""
    rounds, axes = torch.arange(pairs) // 3, torch.arange(pairs) % 3
    has_share_left = rounds < torch.tensor(pairs_per_axis)[axes]
    return axes * has_share_left


def consecutive_axes(pairs_per_axis: Sequence[int]) -> Tensor:
    """The axis of each pair: a run for time, then one for height and one for width."""
    return torch.tensor([axis for axis, count in enumerate(pairs_per_axis) for _ in range(count)])


def build_rope(positions: Tensor, frequencies: Tensor, axes: Tensor | None = None, amplitude: float = 1.0) -> Rope:
    """`positions` is [tokens], or [tokens, 3] with the `axes` that each pair reads. All are on one device."""
    by_pair = positions[:, None] if axes is None else positions[:, axes]
    angles = by_pair * frequencies
    if amplitude == 1:
        return Rope(angles.cos(), angles.sin())
    return Rope(angles.cos() * amplitude, angles.sin() * amplitude)
