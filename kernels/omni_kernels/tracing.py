"""Registers the ops with `torch.library`, so they cause no graph break and are still checked at first use."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.activation import gated_sigmoid, gated_silu, relu_squared
from omni_kernels.attention import AttentionRows, attention
from omni_kernels.dispatch import Op
from omni_kernels.grouped import grouped_linear
from omni_kernels.linear import gated_linear, is_plain_cpu_matmul, linear
from omni_kernels.norm import add_rms_norm, rms_norm
from omni_kernels.quantization import new_output, to_fp8
from omni_kernels.quantized_linear import int8_gated_linear, int8_linear, scaled_linear
from omni_kernels.rope import qk_norm_rope


def _opaque(name: str, schema: str, run: Callable[..., Any], like: Callable[..., Any]) -> Callable[..., Any]:
    """Defines a custom op that calls `run`. For tracing, `like` gives tensors with the results' shapes and dtypes."""

    def each(change: Callable[[Tensor], Tensor], function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function`, so that `change` is applied to each tensor that it returns."""

        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if isinstance(result, Tensor):
                return change(result)
            return tuple(map(change, result))

        return call

    torch.library.define(f"omni::{name}", schema)
    torch.library.impl(f"omni::{name}", "default", each(Tensor.contiguous, run))
    torch.library.register_fake(f"omni::{name}", each(lambda x: x.new_empty(x.shape), like))
    return getattr(torch.ops.omni, name).default


def _fuse_unless_twinned(op: Op, schema: str, like: Callable[..., Any]) -> None:
    """Under `torch.compile`, a twin runs as a custom op, and a torch version is traced so that it can fuse.

    A result with a scale for each token does not fit the schema, so the compiler is left to fuse that too.
    """
    opaque = _opaque(op.name, schema, op, like)

    def traced(x: Tensor, *args: Any) -> Any:
        is_opaque = op.backend(x.device) != "torch" and not any(isinstance(arg, torch.dtype) for arg in args)
        version = opaque if is_opaque else op.torch_version
        return version(x, *args)

    op.traced = traced


def _attend_by_tables(*arguments: Any) -> Tensor:
    q, k, v, prefix_k, prefix_v, table, host_table, causal, fp8_scale = arguments
    rows = AttentionRows.of_tables(table, host_table)
    return attention(q, k, v, prefix_k, prefix_v, rows, causal, fp8_scale)


def _trace_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    rows: AttentionRows,
    causal: bool,
    fp8_scale: Tensor | None = None,
) -> Tensor:
    """Passes the rows as tensors, so that a new prompt length does not cause a recompilation."""
    return _attention(q, k, v, prefix_k, prefix_v, rows.table, rows.host_table, causal, fp8_scale)


def _trace_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not is_plain_cpu_matmul(x, weight):
        return F.linear(x, weight, bias)
    if linear.uses_native or x.ndim != 2 or x.shape[0] != 1:
        return _linear(x, weight, bias)
    out = (x.float() * weight.float()).sum(1)[None]  # For one row, the compiler can fuse a multiply and a sum.
    return (out if bias is None else out + bias).to(x.dtype)


_ATTENTION_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? prefix_k, Tensor? prefix_v, Tensor table, Tensor host_table, bool causal, "
    "Tensor? fp8_scale) -> Tensor"
)
_attention = _opaque("attention", _ATTENTION_SCHEMA, _attend_by_tables, lambda q, *rest: new_output(q, rest[-1]))
attention.traced = _trace_attention
_linear = _opaque("linear", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor", linear, F.linear)
linear.traced = _trace_linear
_fuse_unless_twinned(
    gated_linear, "(Tensor x, Tensor gate_weight, Tensor up_weight) -> Tensor", lambda x, gate, up: F.linear(x, up)
)
grouped_linear.traced = _opaque(
    "grouped_linear",
    "(Tensor x, Tensor weights, Tensor ends) -> Tensor",
    grouped_linear,
    lambda x, weights, ends: F.linear(x, weights[0]),
)
int8_gated_linear.traced = _opaque(
    "int8_gated_linear",
    "(Tensor x, Tensor gate, Tensor gate_scale, Tensor up, Tensor up_scale, bool quantize_input) -> Tensor",
    int8_gated_linear,
    lambda x, gate, *_: x.new_empty(x.shape[0], gate.shape[0]),
)
int8_linear.traced = _opaque(
    "int8_linear",
    "(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias, bool quantize_input) -> Tensor",
    int8_linear,
    lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]),
)
scaled_linear.traced = _opaque(
    "scaled_linear",
    "(Tensor x, Tensor? x_scale, Tensor weight, Tensor weight_scale, Tensor? bias, ScalarType out_dtype) -> Tensor",
    scaled_linear,
    lambda x, x_scale, weight, *rest: x.new_empty(x.shape[0], weight.shape[0], dtype=rest[-1]),
)
_fuse_unless_twinned(
    rms_norm,
    "(Tensor x, Tensor weight, float eps, Tensor? fp8_scale=None, bool zero_centered=False) -> Tensor",
    lambda x, weight, eps, scale=None, *_: new_output(x, scale),
)
_fuse_unless_twinned(
    add_rms_norm,
    "(Tensor x, Tensor residual, Tensor weight, float eps, Tensor? fp8_scale=None, bool zero_centered=False) "
    "-> (Tensor, Tensor)",
    lambda x, total, weight, eps, scale=None, *_: (new_output(total, scale), total),
)
_fuse_unless_twinned(
    qk_norm_rope,
    "(Tensor q, Tensor k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float eps, "
    "bool zero_centered=False) -> (Tensor, Tensor)",
    lambda q, k, *_: (q, k),
)
_fuse_unless_twinned(
    gated_silu,
    "(Tensor gate, Tensor up, Tensor? fp8_scale=None) -> Tensor",
    lambda gate, up, scale=None: new_output(gate, scale),
)
_fuse_unless_twinned(
    gated_sigmoid,
    "(Tensor gate, Tensor x, Tensor? fp8_scale=None) -> Tensor",
    lambda gate, x, scale=None: new_output(x.flatten(1), scale),
)
_fuse_unless_twinned(
    relu_squared, "(Tensor x, Tensor? fp8_scale=None) -> Tensor", lambda x, scale=None: new_output(x, scale)
)
_fuse_unless_twinned(to_fp8, "(Tensor x, Tensor fp8_scale) -> Tensor", new_output)
