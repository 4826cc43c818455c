"""Tensors in, tensors out. Each op has a torch version, which is its specification, and a Triton one for GPUs.

Sequences are packed: the first dimension counts the tokens of all rows, one after the other.
"""

from omni_kernels import tracing  # noqa: F401
from omni_kernels.activation import gated_silu, relu_squared
from omni_kernels.attention import AttentionRows, attention
from omni_kernels.grouped import grouped_linear
from omni_kernels.linear import linear
from omni_kernels.norm import add_rms_norm, rms_norm
from omni_kernels.paged import FixedRows, PagedRow, PagedRows, paged_attention
from omni_kernels.precision import has_fp8_products, is_emulated
from omni_kernels.quantization import Quantization, Quantized, quantize_rows, to_fp8
from omni_kernels.quantized_linear import fp8_linear, int8_linear, scaled_linear
from omni_kernels.rope import qk_norm_rope

OPS = (
    rms_norm,
    add_rms_norm,
    qk_norm_rope,
    gated_silu,
    relu_squared,
    attention,
    paged_attention,
    grouped_linear,
    to_fp8,
    quantize_rows,
    scaled_linear,
)

__all__ = [
    "OPS",
    "AttentionRows",
    "FixedRows",
    "PagedRow",
    "PagedRows",
    "Quantization",
    "Quantized",
    "add_rms_norm",
    "attention",
    "fp8_linear",
    "gated_silu",
    "grouped_linear",
    "has_fp8_products",
    "int8_linear",
    "is_emulated",
    "linear",
    "paged_attention",
    "qk_norm_rope",
    "quantize_rows",
    "relu_squared",
    "rms_norm",
    "scaled_linear",
    "to_fp8",
]
