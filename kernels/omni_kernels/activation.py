"""The MLPs' activations."""

import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import Op


@Op
def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate).mul_(up)


@Op
def relu_squared(x: Tensor) -> Tensor:
    return x.relu().square_()
