"""Small helpers for packed tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def join(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` without the copy for a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)
