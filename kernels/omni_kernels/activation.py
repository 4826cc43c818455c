"""The MLPs' activations, on [tokens, width]. `quantization` makes the result an 8-bit matmul's input."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import needs_gradient, tokenwise
from omni_kernels.quantization import Quantization, quantized_if_asked


@tokenwise(2)
def gated_silu(gate: Tensor, up: Tensor, quantization: Quantization = None) -> Any:
    return quantized_if_asked(F.silu(gate).mul_(up), quantization)


@tokenwise(1)
def relu_squared(x: Tensor, quantization: Quantization = None) -> Any:
    positive = x.relu()
    squared = positive.square() if needs_gradient(x) else positive.square_()
    return quantized_if_asked(squared, quantization)
