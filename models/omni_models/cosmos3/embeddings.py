"""The small layers around the towers: time, patches and per-embodiment projections."""

import math
from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from omni_models.layers.linear import Linear, moving_only

_WAVES = 128  # frequencies of the sinusoidal timestep embedding


class TimeEmbedder(nn.Module):
    """The timestep embedding. It stays float32 under autocast and through `.to(dtype)`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear_1 = Linear(2 * _WAVES, width)
        self.linear_2 = Linear(width, width)

    def forward(self, times: Tensor) -> Tensor:
        """[batch] to [batch, width]."""
        waves = torch.arange(_WAVES, dtype=torch.float32, device=times.device)
        frequencies = torch.exp(-math.log(10000) * waves / _WAVES)
        angles = times[:, None] * frequencies
        with torch.autocast(times.device.type, enabled=False):
            sinusoids = torch.cat([angles.cos(), angles.sin()], -1)
            return self.linear_2(F.silu(self.linear_1(sinusoids)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(moving_only(fn), recurse)


class DomainLinear(nn.Module):
    """A linear layer with a weight and a bias for each embodiment, stored as rows of two tables."""

    def __init__(self, in_features: int, out_features: int, domains: int) -> None:
        super().__init__()
        self.fc = nn.Embedding(domains, in_features * out_features)
        self.bias = nn.Embedding(domains, out_features)

    def forward(self, x: Tensor, domain: int) -> Tensor:
        row = torch.full((), domain, device=x.device)
        weight = self.fc(row).view(x.shape[-1], -1)  # [in_features, out_features]
        return x @ weight + self.bias(row)


def patchify(latents: Tensor, patch: int) -> Tensor:
    """[batch, channels, frames, height, width] to [batch, frames, tokens, patch² · channels], padded with zeros."""
    height, width = latents.shape[-2:]
    if height % patch or width % patch:
        latents = F.pad(latents, (0, -width % patch, 0, -height % patch))
    tiles = latents.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))  # [b, c, t, h, p, w, q]
    return tiles.permute(0, 2, 3, 5, 4, 6, 1).flatten(4).flatten(2, 3)


def unpatchify(tokens: Tensor, patch: int, height: int, width: int) -> Tensor:
    """Undoes `patchify`, padding included."""
    rows = math.ceil(height / patch)
    tiles = tokens.unflatten(3, (patch, patch, -1)).unflatten(2, (rows, -1))  # [b, t, h, w, p, q, c]
    padded = tiles.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)  # [b, c, t, h * p, w * q]
    return padded[..., :height, :width]
