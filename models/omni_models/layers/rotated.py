"""ConvRot's linear layers: int8 or int4 weights whose groups of columns were multiplied by a Hadamard matrix.

The rotation spreads outliers before rounding. Both matrices are symmetric and their own inverse, so the input is
rotated in the same way and the weight stays as it is stored. Activations are never quantized.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import omni_kernels as kernels
from omni_models.layers.linear import QuantizedLinear


class RotatedLinear(QuantizedLinear):
    """Takes the place of a layer on the meta device. `rotation_size` columns are rotated together, and 1 means none."""

    seed_size: int  # The Hadamard matrix is a Kronecker power of one of this size.

    def __init__(self, source: nn.Linear, rotation_size: int) -> None:
        super().__init__(source.in_features, source.out_features, bias=False, device="meta")
        self.bias = source.bias
        self.rotation_size = rotation_size

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        output = self._multiply(self._rotate(x.reshape(-1, self.in_features)), bias)
        return output.view(*x.shape[:-1], self.out_features)

    def _rotate(self, x: Tensor) -> Tensor:
        if self.rotation_size == 1:
            return x
        # It is built on the device for each call. So nothing is copied from the host, and no stream or graph shares it.
        signs = seed = self._seed(x)
        while len(signs) < self.rotation_size:
            signs = torch.kron(signs, seed)
        groups = x.reshape(-1, self.rotation_size)
        return kernels.linear(groups, signs * self.rotation_size**-0.5, None).view(x.shape)

    def _seed(self, like: Tensor) -> Tensor:
        raise NotImplementedError

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


class RotatedInt8Linear(RotatedLinear):
    """ComfyUI's `int8_tensorwise`. The scale is [outputs, 1], or a scalar."""

    seed_size = 4

    def __init__(self, source: nn.Linear, rotation_size: int, *, scales_each_row: bool) -> None:
        super().__init__(source, rotation_size)
        self.weight = _empty((self.out_features, self.in_features), torch.int8)
        self.weight_scale = _empty((self.out_features, 1) if scales_each_row else (), torch.float32)

    def _seed(self, like: Tensor) -> Tensor:
        """Ones, with -1 on the anti-diagonal."""
        return 1 - 2 * torch.eye(4, dtype=like.dtype, device=like.device).flip(0)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        scales = self.weight_scale.flatten().expand(self.out_features).contiguous()
        if x.is_cpu:
            return kernels.int8_linear(x, self.weight, scales, bias, False)
        return kernels.scaled_linear(x, None, self.weight, scales, bias, x.dtype)


class RotatedInt4Linear(RotatedLinear):
    """ComfyUI's `awq_w4a16`: two codes in a byte, with a scale and a zero for each group of a row's columns."""

    seed_size = 2

    def __init__(self, source: nn.Linear, rotation_size: int, *, group_size: int, scale_dtype: torch.dtype) -> None:
        super().__init__(source, rotation_size)
        groups = self.in_features // group_size
        self.weight = _empty((self.out_features, self.in_features // 2), torch.int8)
        self.weight_scale = _empty((groups, self.out_features), scale_dtype)
        self.weight_zeros = _empty((groups, self.out_features), scale_dtype)

    def _seed(self, like: Tensor) -> Tensor:
        """Sylvester's [[1, 1], [1, -1]]."""
        bits = torch.arange(2, dtype=like.dtype, device=like.device)
        return 1 - 2 * torch.outer(bits, bits)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, self._dequantized(x.dtype), bias)

    def _dequantized(self, dtype: torch.dtype) -> Tensor:
        even, odd = self.weight & 15, (self.weight >> 4) & 15
        codes = torch.stack([even, odd], -1).sub_(8).view(self.out_features, len(self.weight_scale), -1)
        scales, zeros = (part.T[..., None].to(dtype).contiguous() for part in (self.weight_scale, self.weight_zeros))
        return torch.addcmul(zeros, codes, scales).flatten(1)


def _empty(shape: Sequence[int], dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)
