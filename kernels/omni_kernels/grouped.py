"""The matmul of a mixture of experts: each run of rows is multiplied by its own expert's weight."""

from itertools import pairwise

import torch
from torch import Tensor

from omni_kernels.dispatch import op
from omni_kernels.linear import linear


@op()
def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x: [rows, inputs], sorted by expert; weights: [experts, outputs, inputs]; ends: where each expert's rows end.

    This version reads `ends` on the host. The Triton one does not, so a CUDA graph can replay it.
    """
    runs = enumerate(pairwise([0, *ends.tolist()]))
    return torch.cat([linear(x[start:end], weights[expert]) for expert, (start, end) in runs if end > start])
