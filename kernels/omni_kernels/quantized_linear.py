"""Matmuls with 8-bit weights. A weight is [outputs, inputs], and a real value is the stored one times its scale."""

import torch
from torch import Tensor

from omni_kernels.activation import gated_silu
from omni_kernels.dispatch import first_tokens, op
from omni_kernels.linear import linear
from omni_kernels.quantization import FP8, quantize_rows, to_fp8


@op(triton=False, native=True, sample=first_tokens(1))
def int8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, quantize_input: bool) -> Tensor:
    """The CPU's int8 matmul. x: floats [tokens, inputs]; weight: int8; weight_scale: float32 [outputs].

    With `quantize_input`, each token is quantized as `quantize_rows` does it. Without, the weight is dequantized.
    The result and the bias have x's dtype.
    """
    if not quantize_input:
        return scaled_linear.torch_version(x, None, weight, weight_scale, bias, x.dtype)
    values, scales = quantize_rows.torch_version(x, torch.int8)
    return scaled_linear.torch_version(values, scales, weight, weight_scale, bias, x.dtype)


@op(triton=False, native=True, sample=first_tokens(1))
def int8_gated_linear(
    x: Tensor, gate_weight: Tensor, gate_scale: Tensor, up_weight: Tensor, up_scale: Tensor, quantize_input: bool
) -> Tensor:
    """`gated_linear` with `int8_linear`'s matmuls."""
    gate = int8_linear(x, gate_weight, gate_scale, None, quantize_input)
    up = int8_linear(x, up_weight, up_scale, None, quantize_input)
    return gated_silu(gate, up)


@op(sample=first_tokens(2))
def scaled_linear(
    x: Tensor, x_scale: Tensor | None, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """x: [tokens, inputs]; x_scale: float32 [tokens]; weight_scale: float32 [outputs].

    With a scale, x has the weight's dtype, and they are multiplied in 8 bits. Without one, x has `out_dtype`, and the
    weight is dequantized.
    """
    if x_scale is None:
        return linear(x, weight.float().mul_(weight_scale[:, None]).to(out_dtype), bias)
    if suits_fp8_library(x, weight, out_dtype):
        return fp8_library_linear(x, x_scale, weight, weight_scale, bias)
    out = _unscaled_sums(x, weight).mul_(x_scale[:, None]).mul_(weight_scale)
    return (out if bias is None else out.add_(bias)).to(out_dtype)


def _unscaled_sums(x: Tensor, weight: Tensor) -> Tensor:
    """Float32 [tokens, outputs]. On a CPU `_int_mm` is avoided, since it is a hundred times slower without VNNI."""
    if x.is_cuda and x.dtype == torch.int8 and len(x) > 16 and _is_aligned(weight):
        return torch._int_mm(x, weight.T).float()
    with torch.autocast(x.device.type, enabled=False):
        return linear(x.float(), weight.float())


def _is_aligned(weight: Tensor) -> bool:
    return weight.shape[0] % 16 == weight.shape[1] % 16 == 0


def suits_fp8_library(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
    """Whether torch's FP8 matmul takes these, with a scale for each row."""
    return x.is_cuda and x.dtype == FP8 and out_dtype == torch.bfloat16 and _is_aligned(weight)


def fp8_library_linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    scales = x_scale[:, None], weight_scale[None]
    return torch._scaled_mm(x, weight.T, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def fp8_linear(
    x: Tensor, weight: Tensor, input_scale: Tensor, weight_scale: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    """An FP8 matmul with one static float32 scale for x, which is [tokens, inputs], and one for the weight.

    An x that is FP8 already was quantized by the op that made it, and needs an `out_dtype`.
    """
    quantized = x if x.dtype == FP8 else to_fp8(x, input_scale)
    return torch._scaled_mm(quantized, weight.T, input_scale, weight_scale, out_dtype=out_dtype or x.dtype)
