"""Tensors in, tensors out. Each op has a torch version, which is its specification, and faster twins.

The twins are in Triton for GPUs, and in C++ for CPUs.
Sequences are packed: the first dimension counts the tokens of all rows, one after the other.
This package is internal. Its callers write `import omni_kernels as kernels` and find every op here.
"""
# ruff: noqa: F401

from omni_kernels import tracing
from omni_kernels.activation import gated_sigmoid, gated_silu, relu_squared
from omni_kernels.attention import AttentionRows, attention
from omni_kernels.causal_conv import causal_conv
from omni_kernels.convolution import convolution
from omni_kernels.delta_rule import delta_rule
from omni_kernels.fused import Layer, Projection, fused_layers
from omni_kernels.grouped import grouped_linear
from omni_kernels.linear import gated_linear, linear
from omni_kernels.norm import add_rms_norm, rms_norm
from omni_kernels.paged import FixedRows, PagedRow, PagedRows, paged_attention
from omni_kernels.precision import has_fp8_matmul, is_emulated
from omni_kernels.quantization import Quantization, Quantized, quantize_rows, to_fp8
from omni_kernels.quantized_linear import fp8_linear, int8_gated_linear, int8_linear, scaled_linear
from omni_kernels.rope import qk_norm_rope
from omni_kernels.state_rows import FixedStateRows, StateRow, StateRows

OPS = (
    rms_norm,
    add_rms_norm,
    qk_norm_rope,
    gated_silu,
    gated_sigmoid,
    relu_squared,
    attention,
    paged_attention,
    causal_conv,
    delta_rule,
    linear,
    gated_linear,
    grouped_linear,
    to_fp8,
    quantize_rows,
    scaled_linear,
    int8_linear,
    int8_gated_linear,
    convolution,
    fused_layers,
)
TRITON_OPS = tuple(op for op in OPS if op.has_triton)
NATIVE_OPS = tuple(op for op in OPS if op.has_native)
