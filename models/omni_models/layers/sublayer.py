"""What a decoder layer's attention and MLP have in common."""

from collections.abc import Callable
from typing import Self

from torch import Tensor, nn

from omni_models.layers.linear import fp8_input_scale, pack


class Sublayer(nn.Module):
    """A module whose first projections all read the output of the norm before it.

    Its `forward` takes `fp8_result`: the dtype of the results if this pass uses FP8 products, and otherwise None.
    """

    shares_input_scale = False  # Loading sets this if the first projections' FP8 input scales are all equal.

    @property
    def input_projections(self) -> list[nn.Module]:
        raise NotImplementedError

    def input_scale(self) -> Tensor | None:
        """The scale with which the norm can write FP8 for this module. With None, each projection quantizes."""
        return fp8_input_scale(self.input_projections) if self.shares_input_scale else None

    def pack_weights(self) -> None:
        pack(self.input_projections)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.pack_weights()
        return self
