"""Eight-bit activations. An op that feeds an 8-bit matmul is told how to quantize, and writes 8 bits itself."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_kernels.dispatch import first_tokens, op

FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
INT8_MAX = 127  # -128 is left out, so that the range is symmetric.
SMALLEST_PEAK = 1e-30  # A row of zeros still gets a scale that it can be divided by.

# How an op quantizes its result. A tensor is a static float32 scale, and the result is then an FP8 tensor.
# A dtype asks for a scale for each token, and the result is then a `Quantized`. None leaves the result as it is.
Quantization = Tensor | torch.dtype | None


class Quantized(NamedTuple):
    """A real value is the stored one times its row's scale."""

    values: Tensor  # int8 or FP8 [rows, width]
    scales: Tensor  # float32 [rows]


@op(sample=first_tokens(1))
def to_fp8(x: Tensor, fp8_scale: Tensor) -> Tensor:
    """x: [tokens, width], divided by the float32 scale. Values past FP8's range saturate."""
    return (x.float() / fp8_scale).clamp_(-FP8_MAX, FP8_MAX).to(FP8)


@op(sample=first_tokens(1))
def quantize_rows(x: Tensor, dtype: torch.dtype) -> Quantized:
    """x: [rows, width]. Each row's largest magnitude becomes the dtype's, and ties round to even."""
    peaks = x.abs().amax(1).float().clamp(min=SMALLEST_PEAK)
    scales = peaks / (FP8_MAX if dtype == FP8 else INT8_MAX)
    values = x / scales[:, None]
    if dtype == torch.int8:
        values.round_()
    return Quantized(values.to(dtype), scales)


def quantized_if_asked(x: Tensor, quantization: Quantization) -> Any:
    if quantization is None:
        return x
    if isinstance(quantization, Tensor):
        return to_fp8.torch_version(x, quantization)
    return quantize_rows.torch_version(x, quantization)


def new_output(like: Tensor, quantization: Quantization) -> Any:
    """Contiguous memory for an op's result."""
    if quantization is None:
        return like.new_empty(like.shape)
    if isinstance(quantization, Tensor):
        return like.new_empty(like.shape, dtype=FP8)
    values = like.new_empty(like.shape, dtype=quantization)
    scales = like.new_empty(like.shape[0], dtype=torch.float32)
    return Quantized(values, scales)
