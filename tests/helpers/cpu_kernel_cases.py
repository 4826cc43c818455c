"""Awkward inputs for the CPU's own ops, and for the edges of the C++ kernels' blocks, with naive float64 answers."""

from functools import cache

import torch
import torch.nn.functional as F

import omni_kernels as kernels
from omni_kernels.cpu import library
from tests.helpers import kernel_cases as common

RUNNABLE = library.runnable_variants(torch.cpu.get_capabilities() | {"cpu_name": ""})


def naive_int8_linear(x, weight, scale, bias, quantize_input):
    if quantize_input:  # in float32, which decides where a value rounds to
        steps = x.float().abs().amax(1, keepdim=True) / 127
        x = (x.float() / steps).nan_to_num().round() * steps.double()
    return F.linear(x, weight * scale[:, None], bias)


def naive_int8_gated_linear(x, gate, gate_scale, up, up_scale, quantize_input):
    gates = naive_int8_linear(x, gate, gate_scale, None, quantize_input)
    return F.silu(gates) * naive_int8_linear(x, up, up_scale, None, quantize_input)


def naive_convolution(x, weight, bias, padding):
    """With too few frames, zeros come before them."""
    missing = max(0, weight.shape[2] - x.shape[1])
    return F.conv3d(F.pad(x.movedim(-1, 1), [padding] * 4 + [missing, 0]), weight, bias).movedim(1, -1)


NAIVE = common.NAIVE | {
    "linear": F.linear,
    "gated_linear": lambda x, gate, up: F.silu(F.linear(x, gate)) * F.linear(x, up),
    "int8_linear": naive_int8_linear,
    "int8_gated_linear": naive_int8_gated_linear,
    "convolution": naive_convolution,
}


def strided(dtype, *shape):
    """Its rows have gaps between them, and start at an odd address."""
    return torch.randn(*shape[:-1], shape[-1] + 3).to(dtype)[..., 1:-2]


def matmul_cases(dtype):
    # These end just past each route's limit, and past a vector, a tile, a chunk, a block and a job.
    for tokens, outputs, inputs in [
        (1, 1, 1),
        (1, 203, 577),
        (3, 17, 64),
        (6, 35, 31),
        (12, 70, 1030),
        (13, 7, 3),
        (33, 101, 130),
        (40, 1543, 18),
        (70, 8, 2051),
        (17, 10, 1100),
        (275, 21, 33),
    ]:
        x, bias = strided(dtype, tokens, inputs), torch.randn(outputs).to(dtype)
        gate, up = (strided(dtype, outputs, inputs).div_(inputs**0.5) for _ in range(2))
        yield kernels.linear, (x, up, bias)
        yield kernels.gated_linear, (x, gate, up)
        gate, up = torch.randint(-127, 128, (2, outputs, inputs), dtype=torch.int8)
        gate_scale, up_scale = torch.rand(2, outputs) / (50 * inputs**0.5)
        for quantize_input in (False, True):
            yield kernels.int8_linear, (x, up, up_scale, bias, quantize_input)
            yield kernels.int8_gated_linear, (x, gate, gate_scale, up, up_scale, quantize_input)
    yield kernels.linear, (strided(dtype, 2, 3, 7, 18)[..., ::2], strided(dtype, 5, 9), None)
    yield kernels.linear, (strided(dtype, 9), strided(dtype, 5, 9), None)


def convolution_cases(dtype):
    for video, outputs, time_taps, side, padding in [
        ((1, 1, 1, 1, 1), 1, 3, 3, 1),
        ((2, 4, 5, 3, 37), 13, 3, 3, 1),  # several blocks of channels, and panels that cross videos
        ((1, 2, 4, 5, 59), 7, 3, 3, 1),  # fewer frames than taps
        ((2, 1, 3, 4, 120), 5, 3, 3, 1),
        ((1, 5, 2, 3, 20), 40, 3, 1, 0),
        ((1, 3, 9, 11, 3), 8, 1, 2, 1),
    ]:
        weight = torch.randn(outputs, video[-1], time_taps, side, side).to(dtype) / 8
        yield kernels.convolution, (strided(dtype, *video), weight, torch.randn(outputs).to(dtype), padding)


def attention_cases(dtype):
    # Several blocks of keys and several jobs, an odd last key, a row without tokens, and a row of few queries.
    for lengths, prefixes, heads, kv_heads, dim in [
        ([201, 0, 2], [(3, 200), (0, 5), (0, 203)], 3, 1, 6),
        ([9], [(1, 191)], 2, 2, 34),
    ]:
        rows, tokens = kernels.AttentionRows(lengths, prefixes, "cpu"), sum(lengths)
        qkv = [2 * torch.randn(tokens, count + 1, dim).to(dtype)[:, 1:] for count in (heads, kv_heads, kv_heads)]
        stored = torch.randn(203, 2, kv_heads, dim).to(dtype).unbind(1)
        for causal in (False, True):
            yield kernels.attention, (*qkv, *stored, rows, causal)


@cache
def _every_case(dtype):
    shared = common.cases(dtype, "cpu")
    torch.manual_seed(0)
    return [*shared, *matmul_cases(dtype), *convolution_cases(dtype), *attention_cases(dtype)]


def cases(op, dtype):
    """The arguments of each case of this op."""
    return [arguments for other, arguments in _every_case(dtype) if other is op]


def naive(op, arguments):
    return NAIVE[op.name](*(x.double() if torch.is_tensor(x) else x for x in arguments))


def random_layer(dtype, stored, *, is_int8=False, is_edge=False, width=22, q_width=24, inner=37):
    """Edge has relu² and no norms of heads. The other kind also has biases."""

    def projection(outputs, inputs, has_bias=False):
        weight = torch.randn(outputs, inputs) / inputs**0.5
        bias = torch.randn(outputs).to(dtype) if has_bias else None
        if not is_int8:
            return kernels.Projection(weight.to(dtype), bias)
        values, scales = kernels.quantize_rows(weight, torch.int8)
        return kernels.Projection(values, bias, scales)

    kv_width, head_dim = stored.shape[-2:].numel(), stored.shape[-1]
    shapes = [(q_width, width), (kv_width, width), (kv_width, width), (width, q_width)]
    attention = [projection(*shape, has_bias=not is_edge) for shape in shapes]
    mlp = [None if is_edge else projection(inner, width), projection(inner, width), projection(width, inner)]
    input_norm, mlp_norm = (1 + torch.randn(2, width) / 4).to(dtype)
    head_norms = (None, None) if is_edge else (1 + torch.randn(2, head_dim) / 4).to(dtype)
    return kernels.Layer(input_norm, *head_norms, mlp_norm, *attention, *mlp, *stored, 1e-5)


def stack_arguments(dtype, length, *, is_paged, is_int8=False):
    """Two layers, and two rows of which the first has one token. Returns the stored K/V too."""
    stored = torch.randn(2, 2, 6, 4, 2, 6).to(dtype)  # [layers, K and V, pages, page_size, kv_heads, head_dim]
    paged_rows = [kernels.PagedRow(5, 1, 6, [3, 0]), kernels.PagedRow(2, length, 2 + length, [1, 5, 2, 4])]
    rows = kernels.PagedRows(paged_rows, 4, "cpu")
    if not is_paged:
        stored, rows = stored.flatten(2, 3), kernels.AttentionRows([1, length], [(3, 20), (0, 2)], "cpu")
    layers = [random_layer(dtype, own, is_int8=is_int8, is_edge=index == 1) for index, own in enumerate(stored)]
    angles = torch.randn(1 + length, 3)
    return (torch.randn(1 + length, 22).to(dtype), angles.cos(), angles.sin(), layers, rows), stored
