"""Awkward inputs for every op, each with a naive float64 answer."""

from functools import cache

import torch
import torch.nn.functional as F

import omni_kernels as kernels
from omni_kernels.dispatch import StatefulOp
from omni_kernels.quantization import FP8

EPS = 1e-5
ROW_QUANTIZERS = (
    kernels.rms_norm,
    kernels.add_rms_norm,
    kernels.gated_silu,
    kernels.gated_sigmoid,
    kernels.relu_squared,
)
FP8_WRITERS = (*ROW_QUANTIZERS, kernels.attention)


def naive_norm(x, weight, eps=EPS, quantization=None, zero_centered=False):
    return x if weight is None else x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight + zero_centered)


def naive_rope(x, weight, cos, sin, eps, zero_centered=False):
    x, turned = naive_norm(x, weight, eps, None, zero_centered), 2 * cos.shape[1]
    rotated = torch.complex(*x[..., :turned].chunk(2, -1)) * torch.complex(cos, sin)[:, None]
    return torch.cat([rotated.real, rotated.imag, x[..., turned:]], -1)


def naive_attention(q, k, v, prefix_k, prefix_v, rows, causal):
    """One dense mask over every key of every row."""
    stored = 0 if prefix_k is None else len(prefix_k)
    visible = torch.zeros(len(q), stored + len(q), dtype=torch.bool, device=q.device)
    for start, length, prefix_start, prefix_length in rows.spans:
        for token in range(start, start + length):
            visible[token, prefix_start : prefix_start + prefix_length] = True
            visible[token, stored + start : stored + (token + 1 if causal else start + length)] = True
    if stored:
        k, v = torch.cat([prefix_k, k]), torch.cat([prefix_v, v])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def naive_paged_attention(q, k_pages, v_pages, rows):
    """A query at a time, over the keys that it may see."""
    size, outputs = k_pages.shape[1], []
    for row in (
        rows.rows if rows.eager else [kernels.PagedRow(x[2], x[1], x[3], x[5:], x[4]) for x in rows.table.tolist()]
    ):
        for position in range(row.first, row.first + row.length):
            seen = [j for j in range(row.context) if j // row.block <= position // row.block]
            k, v = (torch.stack([x[row.pages[j // size], j % size] for j in seen]) for x in (k_pages, v_pages))
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            weights = (torch.einsum("hd,khd->hk", q[len(outputs)], k) / q.shape[-1] ** 0.5).softmax(-1)
            outputs.append(torch.einsum("hk,khd->hd", weights, v))
        outputs += [] if rows.eager else [torch.zeros_like(q[0])] * (rows.longest - row.length)
    return torch.stack(outputs)


def naive_grouped_linear(x, weights, ends):
    return torch.stack([weights[int((ends <= row).sum())] @ x[row] for row in range(len(x))])


def naive_scaled_linear(x, x_scale, weight, weight_scale, bias, out_dtype):
    real_x = x if x_scale is None else x * x_scale[:, None]
    return F.linear(real_x, weight * weight_scale[:, None], bias)


NAIVE = {
    "scaled_linear": naive_scaled_linear,
    "quantize_rows": lambda x, dtype: x,
    "grouped_linear": naive_grouped_linear,
    "paged_attention": naive_paged_attention,
    "rms_norm": naive_norm,
    "add_rms_norm": lambda x, residual, *rest: (naive_norm(x + residual, *rest), x + residual),
    "qk_norm_rope": lambda q, k, qw, kw, *rest: (naive_rope(q, qw, *rest), naive_rope(k, kw, *rest)),
    "gated_silu": lambda gate, up: gate * gate.sigmoid() * up,
    "gated_sigmoid": lambda gate, x: (x / (1 + (-gate).exp())).flatten(1),
    "relu_squared": lambda x: F.relu(x) ** 2,
    "attention": naive_attention,
    "to_fp8": lambda x, scale: (x / scale).clamp(-448, 448),
}


def eight_bit_formats(device):
    has_fp8 = torch.device(device).type == "cpu" or kernels.has_fp8_matmul(device)
    return (torch.int8, FP8) if has_fp8 else (torch.int8,)


@cache
def cases(dtype, device):
    """(op, arguments), which all tests share. Activations are strided views, as after a fused projection."""
    return list(_cases(dtype, device))


def _cases(dtype, device):
    torch.manual_seed(0)
    formats = eight_bit_formats(device)

    def strided(*shape):
        return torch.randn(*shape[:-1], shape[-1] + 3, device=device).to(dtype)[..., 1:-2]

    def weight(width):
        return torch.randn(width, device=device).to(dtype)

    for tokens, width in [(1, 123), (7, 1), (3, 5120)]:
        yield kernels.rms_norm, (300 * strided(tokens, width), weight(width), EPS)  # its squares overflow float16
        yield kernels.add_rms_norm, (strided(tokens, width), strided(tokens, width), weight(width), EPS)
        yield kernels.rms_norm, (strided(tokens, width), weight(width), EPS, None, True)
        yield kernels.add_rms_norm, (strided(tokens, width), strided(tokens, width), weight(width), EPS, None, True)
        yield kernels.gated_silu, (5 * strided(tokens, width), strided(tokens, width))
        yield kernels.relu_squared, (strided(tokens, width),)
        yield kernels.to_fp8, (strided(tokens, width), torch.tensor(0.004, device=device))  # Some values saturate.
        for eight_bits in formats:
            yield kernels.quantize_rows, (strided(tokens, width) * weight(tokens)[:, None], eight_bits)

    for tokens, outputs, inputs in [(1, 3, 5), (16, 48, 512), (17, 32, 256), (131, 130, 70), (2100, 5, 9)]:
        for eight_bits in formats:
            x, bias = strided(tokens, inputs), weight(outputs) if tokens % 2 else None
            stored = kernels.quantize_rows.torch_version(strided(outputs, inputs), eight_bits)
            yield kernels.scaled_linear, (x, None, *stored, bias, dtype)
            yield kernels.scaled_linear, (*kernels.quantize_rows.torch_version(x, eight_bits), *stored, bias, dtype)

    for tokens, q_heads, k_heads, dim, q_norm, k_norm in [
        (1, 6, 3, 20, 1, 1),
        (5, 64, 8, 128, 0, 0),
        (3, 0, 1, 16, 0, 1),
    ]:
        angles = 100 * torch.randn(tokens, dim // 2, device=device)
        q, k = strided(tokens, q_heads, dim), strided(tokens, k_heads, dim)
        weights = [weight(dim) if wanted else None for wanted in (q_norm, k_norm)]
        yield kernels.qk_norm_rope, (q, k, *weights, angles.cos(), angles.sin(), EPS)

    # Partial RoPE and the output gate, where each head's query and gate alternate.
    for tokens, heads, dim, pairs, has_norms in [(3, 3, 256, 32, True), (1, 2, 23, 5, True), (2, 1, 8, 1, False)]:
        angles = 100 * torch.randn(tokens, pairs, device=device)
        q, gate = strided(tokens, heads * 2 * dim).unflatten(1, (heads, 2, dim)).unbind(2)
        weights = [weight(dim) if has_norms else None for _ in "qk"]
        yield kernels.qk_norm_rope, (q, strided(tokens, 1, dim), *weights, angles.cos(), angles.sin(), EPS, has_norms)
        yield kernels.gated_sigmoid, (gate, strided(tokens, heads, dim))

    for lengths, prefixes, heads, kv_heads, dim in [
        ([1], None, 1, 1, 8),
        ([67, 1, 30], None, 6, 2, 20),
        ([5, 33, 5, 2], [(0, 131), (131, 1), (0, 131), (7, 0)], 4, 1, 128),  # shared, tiny and empty prefixes
        ([3, 3, 3, 3], [(0, 9), (9, 1), (0, 9), (40, 0)], 4, 2, 8),  # small rows, which torch pads
        ([35, 2], [(0, 40), (40, 1)], 2, 1, 256),
        ([64, 65], [(3, 64), (67, 65)], 2, 2, 32),
    ]:
        rows, tokens = kernels.AttentionRows(lengths, prefixes, device), sum(lengths)
        qkv = [2 * strided(tokens, count, dim) for count in (heads, kv_heads, kv_heads)]
        stored = [strided(132, kv_heads, dim) if prefixes else None for _ in range(2)]
        for causal in (False, True):
            yield kernels.attention, (*qkv, *stored, rows, causal)

    for counts, outputs, inputs in [([1], 3, 5), ([0, 2, 0, 0, 1], 70, 24), ([64, 0, 67, 16, 1, 0], 20, 130)]:
        ends = torch.tensor(counts, device=device).cumsum(0)
        yield kernels.grouped_linear, (strided(sum(counts), inputs), strided(len(counts), outputs, inputs), ends)

    Row = kernels.PagedRow
    for rows, size, heads, kv_heads, dim in [
        ([Row(0, 1, 1, [3]), Row(70, 1, 71, [9, 2, 4, 5, 0])], 16, 6, 2, 20),  # decoding
        ([Row(0, 37, 37, [1, 2]), Row(33, 7, 40, [5, 3]), Row(32, 1, 33, [5, 0])], 32, 4, 1, 128),  # prefill, a chunk
        ([Row(0, 24, 24, [7, 1, 6, 2, 0, 3], 8), Row(10, 2, 16, [4, 5, 8, 9], 8)], 4, 2, 2, 8),  # blocks, a sub-block
        ([Row(39, 1, 40, [9, 2, 4, 5, 0, 1, 3, 8, 7, 6]), Row(2, 1, 3, [9])], 4, 4, 2, 8),  # split keys, an empty split
        ([Row(68, 4, 72, [9, 2, 4, 5, 0, 1, 3, 8, 7])], 8, 2, 1, 20),  # split keys under several queries
        ([Row(3, 18, 21, [4, 1, 0]), Row(8, 1, 9, [2, 7])], 8, 6, 1, 256),  # Qwen3.5's heads
        ([Row(39, 1, 40, [9, 2, 4, 5, 0, 1, 3, 8, 7, 6])], 4, 6, 1, 256),
    ]:
        pages = torch.full((2, 10, size, kv_heads, dim), torch.nan, device=device, dtype=dtype)
        for row in rows:
            for at in range(row.context):
                pages[:, row.pages[at // size], at % size] = 2 * strided(2, kv_heads, dim)
        q = 2 * strided(sum(row.length for row in rows), heads, dim)
        yield kernels.paged_attention, (q, *pages, kernels.PagedRows(rows, size, device))
        longest, rows = max(row.length for row in rows), [*rows, Row(0, 0, 0, [])]
        width = 1 + max(len(row.pages) for row in rows)
        table = torch.tensor(
            [row.entry(n * longest, width) for n, row in enumerate(rows)], dtype=torch.int32, device=device
        )
        q = 2 * strided(len(rows) * longest, heads, dim)
        yield kernels.paged_attention, (q, *pages, kernels.FixedRows(table, longest))


def with_quantization(op, arguments, quantization):
    """It is a norm's last argument but one, if the case says that it is zero-centered, and otherwise the last."""
    if op in (kernels.rms_norm, kernels.add_rms_norm) and arguments[-1] is True:
        return *arguments[:-2], quantization, True
    return *arguments, quantization


def stateless(ops):
    """recurrent_cases.py has the others."""
    return [op for op in ops if not isinstance(op, StatefulOp)]


def results_of(result):
    return result if type(result) is tuple else (result,)


def real_values(result):
    if isinstance(result, kernels.Quantized):
        return result.values.double() * result.scales[:, None]
    return result.double()


def assert_quantizes(quantized, expected):
    """Each row is near the expected one, and uses the format's whole range."""
    largest, tolerance = {torch.int8: (127, 3e-2), FP8: (448, 5e-2)}[quantized.values.dtype]
    assert quantized.scales.dtype == torch.float32
    assert ((real_values(quantized) - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()
    assert torch.equal(quantized.values.double().abs().amax(1), largest * expected.any(1).double())


def assert_same(actual, expected, dtype):
    tolerance = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2, FP8: 5e-2}[dtype]
    for got, wanted in zip(results_of(actual), results_of(expected), strict=True):
        if isinstance(got, kernels.Quantized):
            assert_quantizes(got, real_values(wanted))
            continue
        assert (got.shape, got.dtype) == (wanted.shape, dtype)
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def result_dtype(op, dtype):
    return FP8 if op is kernels.to_fp8 else dtype


def assert_writes_fp8(version, op, dtype, device):
    """With a scale, an op's first result is its usual one, quantized."""
    for other, arguments in cases(dtype, device):
        if other is op:
            usual = results_of(op.torch_version(*arguments))[0].double()
            scale = (usual.abs().max().clamp(min=1) / 600).float()  # The largest values saturate.
            quantized = results_of(version(*with_quantization(op, arguments, scale)))[0]
            assert_same(quantized, NAIVE["to_fp8"](usual, scale), FP8)


def assert_quantizes_rows(version, op, dtype, device):
    """With a dtype, an op's first result is its usual one, with a scale for each token."""
    for other, arguments in cases(dtype, device):
        if other is op:
            usual = results_of(op.torch_version(*arguments))[0].double()
            for eight_bits in eight_bit_formats(device):
                quantized = results_of(version(*with_quantization(op, arguments, eight_bits)))[0]
                assert quantized.values.dtype == eight_bits
                assert_quantizes(quantized, usual)


def assert_rounds_to_even_and_keeps_nan(quantize_rows, device):
    x = torch.tensor([[127, 0.5, 1.5, -2.5, -126.6], [0, 0, 0, 0, 0], [1, torch.nan, 2, 3, 4]], device=device)
    quantized = quantize_rows(x, torch.int8)
    assert quantized.values[:2].tolist() == [[127, 0, 2, -2, -127], [0, 0, 0, 0, 0]]
    assert quantized.scales.isfinite().tolist() == [True, True, False]
