"""The ops' C++ twins, for x86-64 CPUs. Each has its op's name, and passes the tensors' addresses to cpu/.

A twin raises `UnsupportedError` for what it leaves to torch. That includes shapes that do not fit each other: the C++
would read past a tensor, and torch has the better message.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from omni_kernels.attention import AttentionRows
from omni_kernels.cpu import interface, library
from omni_kernels.cpu.interface import DTYPES, ERRORS, CKeysAndValues, CLinear, CMatrix, CRope, CSequenceTable
from omni_kernels.delta_rule import count_key_heads
from omni_kernels.dispatch import UnsupportedError
from omni_kernels.fused import Layer, Projection
from omni_kernels.paged import FixedRows, PagedRows
from omni_kernels.precision import is_faster_with_amx
from omni_kernels.quantization import Quantization
from omni_kernels.state_rows import AnyStateRows, StateRows

_ABSENT = CMatrix()
_PLAIN = (Tensor, nn.Parameter)
_MOST_INT8_INPUTS = 2**16  # More could overflow a 32-bit sum.
_MOST_TAPS = 27
_WORK_PER_CALL = 2**30  # in layers × tokens × width². Ctrl-C has to wait for a native call to return.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _project(x, _linear(x, weight, bias))


def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
    return _project(x, _linear(x, up_weight), _linear(x, gate_weight))


def int8_linear(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, quantize_input: bool) -> Tensor:
    return _project(x, _linear(x, weight, bias, weight_scale, quantize_input), None, quantize_input)


def int8_gated_linear(
    x: Tensor, gate_weight: Tensor, gate_scale: Tensor, up_weight: Tensor, up_scale: Tensor, quantize_input: bool
) -> Tensor:
    up, gate = _linear(x, up_weight, None, up_scale, quantize_input), _linear(x, gate_weight, None, gate_scale)
    return _project(x, up, gate, quantize_input)


def _project(x: Tensor, up: CLinear, gate: CLinear | None = None, quantize_input: bool = False) -> Tensor:
    outputs, inputs = up.weight.rows, up.weight.columns
    _require(x.shape[-1:] == (inputs,))
    _require(gate is None or (gate.weight.rows, gate.weight.columns) == (outputs, inputs))
    _require(quantize_input or not is_faster_with_amx(x))
    tokens = _by_token(x if x.ndim == 2 else x.reshape(-1, inputs))
    out = tokens.new_empty(tokens.shape[0], outputs)
    _call("omni_linear", _matrix(tokens), up, gate, quantize_input, _matrix(out))
    return out if x.ndim == 2 else out.view(*x.shape[:-1], outputs)


def convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    batch, frames, height, width, channels = x.shape
    outputs, inputs, stored_time_taps, side, other_side = weight.shape
    time_taps = min(frames, stored_time_taps)
    _require(inputs == channels and side == other_side and time_taps * side**2 <= _MOST_TAPS)
    _require(weight.is_contiguous() and not is_faster_with_amx(x))
    growth = 2 * padding - side + 1
    _require(min(height, width) + growth > 0)

    pixels = _by_token(x.reshape(-1, channels))
    out = x.new_empty(batch, frames - time_taps + 1, height + growth, width + growth, outputs)
    shape = interface.CConvolution(frames, height, width, time_taps, side, padding, stored_time_taps)
    filters = _linear(x, weight.view(outputs, -1), bias)
    _call("omni_convolution", _matrix(pixels), filters, shape, _matrix(out.view(-1, outputs)))
    return out


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, quantization: Quantization = None, zero_centered: bool = False
) -> Tensor:
    _require(quantization is None and x.ndim == 2)
    x, out = _by_token(x), x.new_empty(x.shape)
    gains = _vector(weight, x.shape[1], x.dtype)
    _call("omni_rms_norm", _matrix(x), _ABSENT, gains, zero_centered, eps, _matrix(out), _ABSENT)
    return out


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    quantization: Quantization = None,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    _require(quantization is None and x.ndim == 2 and x.shape == residual.shape and x.dtype == residual.dtype)
    x, residual = _by_token(x), _by_token(residual)
    out, total = residual.new_empty(x.shape), residual.new_empty(x.shape)
    gains = _vector(weight, x.shape[1], x.dtype)
    _call("omni_rms_norm", _matrix(x), _matrix(residual), gains, zero_centered, eps, _matrix(out), _matrix(total))
    return out, total


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        tokens, heads, head_dim = x.shape
        out = x.new_empty(x.shape)
        if heads:
            x, rope = _by_token(x), _rope(cos, sin, tokens, head_dim)
            gains = _vector(weight, head_dim, x.dtype)
            _call("omni_norm_rope", _matrix(x), gains, zero_centered, rope, head_dim, eps, _matrix(out.flatten(1)))
        return out

    return rotated(q, q_weight), rotated(k, k_weight)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prefix_k: Tensor | None,
    prefix_v: Tensor | None,
    rows: AttentionRows,
    causal: bool,
    fp8_scale: Tensor | None = None,
) -> Tensor:
    _require(fp8_scale is None and k.shape[0] == q.shape[0] and not is_faster_with_amx(q[:, 0]))
    _require_grouped_heads(q, k, v)
    q_rows, k, v = _by_token(q), _by_token(k), _by_token(v)
    prefix = CKeysAndValues()
    if prefix_k is not None and prefix_v is not None and prefix_k.numel():
        _require_grouped_heads(q, prefix_k, prefix_v)
        prefix_k, prefix_v = _by_token(prefix_k), _by_token(prefix_v)
        _require(prefix_k.shape[1] == k.shape[1])
        prefix = CKeysAndValues(_matrix(prefix_k), _matrix(prefix_v))
    own, out = CKeysAndValues(_matrix(k), _matrix(v)), q.new_empty(q.shape)
    _call("omni_attention", _matrix(q_rows), own, prefix, _table(rows), q.shape[2], causal, _matrix(out.flatten(1)))
    return out


def paged_attention(q: Tensor, k_pages: Tensor, v_pages: Tensor, rows: PagedRows | FixedRows) -> Tensor:
    _require(rows.longest == 1 or not is_faster_with_amx(q[:, 0]))
    k, v = k_pages.flatten(0, 1), v_pages.flatten(0, 1)
    _require_grouped_heads(q, k, v)
    q_rows, k, v = _by_token(q), _by_token(k), _by_token(v)
    out = q.new_empty(q.shape) if rows.eager else q.new_zeros(q.shape)
    pages, table = CKeysAndValues(_matrix(k), _matrix(v)), _table(rows, k_pages.shape[1])
    _call("omni_attention", _matrix(q_rows), CKeysAndValues(), pages, table, q.shape[2], False, _matrix(out.flatten(1)))
    return out


def causal_conv(x: Tensor, weight: Tensor, states: Tensor, rows: AnyStateRows) -> Tensor:
    channels, taps = weight.shape
    _require(x.shape[1:] == (channels,) and states.shape[1:] == (taps - 1, channels) and weight.is_contiguous())
    x = _by_token(x)
    out = x.new_empty(x.shape) if isinstance(rows, StateRows) else x.new_zeros(x.shape)
    weights = _vector(weight.view(-1), channels * taps, x.dtype)
    _call("omni_causal_conv", _matrix(x), weights, _slots(states, x.dtype), _table(rows), _matrix(out))
    return out


def delta_rule(
    qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, rows: AnyStateRows
) -> Tensor:
    (tokens, channels), (_, heads, key_dim, value_dim) = qkv.shape, states.shape
    key_heads = count_key_heads(channels, heads, key_dim, value_dim)
    _require(key_heads > 0 and heads % key_heads == 0 and channels == 2 * key_heads * key_dim + heads * value_dim)
    _require(a.shape == b.shape == (tokens, heads))
    inputs = [_by_token(x) for x in (qkv, a, b)]
    decay = [_vector(x, heads, torch.float32) for x in (a_log, dt_bias)]
    matrices = _slots(states, torch.float32)
    rule = interface.CDeltaRule(*map(_matrix, inputs), *decay, matrices, key_heads, key_dim, value_dim)
    out = (qkv.new_empty if isinstance(rows, StateRows) else qkv.new_zeros)(tokens, heads * value_dim)
    _call("omni_delta_rule", rule, _table(rows), _matrix(out))
    return out.view(tokens, heads, value_dim)


def fused_layers(
    hidden_states: Tensor,
    cos: Tensor,
    sin: Tensor,
    layers: Sequence[Layer],
    rows: AttentionRows | PagedRows,
    quantize_inputs: bool,
) -> Tensor:
    _require(hidden_states.is_floating_point() and not is_faster_with_amx(hidden_states))
    tokens, head_dim = len(hidden_states), 2 * cos.shape[1]
    described = [_layer(hidden_states, layer, head_dim, quantize_inputs) for layer in layers]
    rope = _rope(cos, sin, tokens, head_dim)
    table = _table(rows, rows.page_size if isinstance(rows, PagedRows) else 0)
    stream = hidden_states.clone(memory_format=torch.contiguous_format)
    update = torch.zeros_like(stream)
    states = _matrix(stream), _matrix(update)
    layers_per_call = max(1, _WORK_PER_CALL // (max(tokens, interface.FEW_ROWS) * stream.shape[1] ** 2))
    for start in range(0, len(described), layers_per_call):
        group = described[start : start + layers_per_call]
        array = (interface.CDecoderLayer * len(group))(*group)
        _call("omni_decoder_layers", *states, array, len(group), rope, table, quantize_inputs)
    return stream.add_(update)


def _layer(x: Tensor, layer: Layer, head_dim: int, quantize_inputs: bool) -> interface.CDecoderLayer:
    """C++ checks that the projections' shapes fit each other."""
    keys, values, width = layer.keys, layer.values, x.shape[1]
    _require(keys.dtype == values.dtype == x.dtype and keys.shape == values.shape and keys.shape[-1] == head_dim)
    _require(keys.is_contiguous() and values.is_contiguous())
    kv_width = keys.shape[-2] * head_dim
    shape = keys.numel() // kv_width, kv_width
    stored = [_matrix_at(_address(plane), x.dtype, shape, (kv_width, 1)) for plane in (keys, values)]

    def described(projection: Projection | None) -> CLinear:
        return CLinear() if projection is None else _linear(x, *projection, quantize_input=quantize_inputs)

    return interface.CDecoderLayer(
        _vector(layer.input_norm, width, x.dtype),
        _vector(layer.q_norm, head_dim, x.dtype),
        _vector(layer.k_norm, head_dim, x.dtype),
        _vector(layer.mlp_norm, width, x.dtype),
        *map(described, (layer.q, layer.k, layer.v, layer.o, layer.gate, layer.up, layer.down)),
        CKeysAndValues(*stored),
        layer.eps,
    )


def _require(is_supported: object) -> None:
    if not is_supported:
        raise UnsupportedError


def _require_grouped_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    _require(q.dtype == k.dtype == v.dtype and k.shape == v.shape and k.numel())
    _require(q.shape[2] == k.shape[2] and q.shape[1] % k.shape[1] == 0)


def _call(name: str, *arguments: Any) -> None:
    status = getattr(library.LIBRARY.functions, name)(*arguments, torch.get_num_threads())
    if status:
        kind, message = ERRORS[status]
        raise kind(message)


def _by_token(x: Tensor) -> Tensor:
    """Floats as [tokens, values]. It may be a copy, so the caller keeps it in a variable while C++ reads it."""
    _require(x.is_floating_point())
    x = x if x.ndim == 2 else x.flatten(1)
    return x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _address(x: Tensor) -> int:
    """A subclass, such as torchao's weight, has its own arithmetic."""
    if type(x) not in _PLAIN or not x.is_cpu or x.layout is not torch.strided or x.dtype not in DTYPES or not x.numel():
        raise UnsupportedError
    return x.data_ptr()


def _matrix(x: Tensor) -> CMatrix:
    return _matrix_at(_address(x), x.dtype, x.shape, x.stride())


@lru_cache(maxsize=4096)
def _matrix_at(address: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> CMatrix:
    """Each forward pass describes the same weights again, and ctypes is slow to build a struct."""
    _require(len(shape) == 2 and (strides[1] == 1 or shape[1] == 1))
    return CMatrix(address, DTYPES[dtype], *shape, strides[0])


def _vector(x: Tensor | None, size: int, dtype: torch.dtype) -> CMatrix:
    if x is None:
        return _ABSENT
    _require(x.shape == (size,) and x.dtype == dtype and x.is_contiguous())
    return _matrix_at(_address(x), dtype, (1, size), (size, 1))


def _slots(states: Tensor, dtype: torch.dtype) -> CMatrix:
    """A pool of states as [slots, values]. It is written to, so it is never copied."""
    first = states[0]
    _require(states.dtype == dtype and first.is_contiguous())
    return _matrix_at(_address(states), dtype, (len(states), first.numel()), (states.stride(0), 1))


def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: Tensor | None = None, quantize_input: bool = False
) -> CLinear:
    """A weight with a scale is int8, and any other has x's dtype."""
    _require(weight.dtype == (x.dtype if scale is None else torch.int8))
    matrix = _matrix(weight)
    if scale is None and bias is None and not quantize_input:
        return CLinear(matrix)
    _require(not quantize_input or (scale is not None and matrix.columns <= _MOST_INT8_INPUTS))
    return CLinear(matrix, _vector(scale, matrix.rows, torch.float32), _vector(bias, matrix.rows, x.dtype))


def _rope(cos: Tensor, sin: Tensor, tokens: int, head_dim: int) -> CRope:
    _require(cos.shape == sin.shape == (tokens, cos.shape[-1]) and 2 * cos.shape[1] <= head_dim)
    _require(cos.dtype == sin.dtype == torch.float32)
    return CRope(_matrix(cos), _matrix(sin))


def _table(rows: AttentionRows | PagedRows | FixedRows | AnyStateRows, page_size: int = 0) -> CSequenceTable:
    table = rows.table
    _require(table.is_cpu and table.dtype == torch.int32 and table.is_contiguous())
    return CSequenceTable(table.data_ptr(), *table.shape, page_size)
