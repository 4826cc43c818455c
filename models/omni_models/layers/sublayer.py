"""What a decoder layer's token mixer and MLP have in common."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.linear import input_quantization, pack


class Sublayer(nn.Module):
    """A module whose first projections all read the output of the norm before it.

    Its `forward` takes `out_dtype`: the dtype of the results if the matmuls run in 8 bits, and otherwise None.
    """

    shares_input_scale = False  # Loading sets this if the first projections quantize their input alike.

    @property
    def input_projections(self) -> list[nn.Module]:
        raise NotImplementedError

    def input_quantization(self) -> kernels.Quantization:
        """How the norm can write 8 bits for this module. With None, each projection quantizes."""
        return input_quantization(self.input_projections) if self.shares_input_scale else None

    def pack_weights(self) -> None:
        pack(self.input_projections)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.pack_weights()
        return self
