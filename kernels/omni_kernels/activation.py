"""Activations and gates, to [tokens, width]. `quantization` makes the result an 8-bit matmul's input."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import first_tokens, needs_gradient, op
from omni_kernels.quantization import Quantization, quantized_if_asked


@op(sample=first_tokens(2))
def gated_silu(gate: Tensor, up: Tensor, quantization: Quantization = None) -> Any:
    return quantized_if_asked(F.silu(gate).mul_(up), quantization)


@op(sample=first_tokens(2))
def gated_sigmoid(gate: Tensor, x: Tensor, quantization: Quantization = None) -> Any:
    """The gate on attention's output. Both are [tokens, heads, head_dim]."""
    return quantized_if_asked((gate.sigmoid() * x).flatten(1), quantization)


@op(sample=first_tokens(1))
def relu_squared(x: Tensor, quantization: Quantization = None) -> Any:
    positive = x.relu()
    squared = positive.square() if needs_gradient(x) else positive.square_()
    return quantized_if_asked(squared, quantization)
