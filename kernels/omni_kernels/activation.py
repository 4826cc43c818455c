"""The MLPs' activations, on [tokens, width]. With `fp8_scale` the result is FP8."""

import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import Op, needs_gradient
from omni_kernels.fp8 import quantized_if_asked


@Op
def gated_silu(gate: Tensor, up: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
    return quantized_if_asked(F.silu(gate).mul_(up), fp8_scale)


@Op
def relu_squared(x: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
    positive = x.relu()
    squared = positive.square() if needs_gradient(x) else positive.square_()
    return quantized_if_asked(squared, fp8_scale)
