"""Awkward inputs for the ops that update a state, with naive float64 answers that go a token at a time."""

import torch
import torch.nn.functional as F

import omni_kernels as kernels

SLOTS = 5
Row = kernels.StateRow
BATCHES = [
    [Row(1, 3, False), Row(1, 0, True), Row(1, 4, False)],  # decoding
    [Row(67, 4, False), Row(1, 1, False), Row(2, 0, True), Row(32, 2, True)],  # over blocks, and fewer tokens than taps
    [Row(2, 3, False)],
]


def naive_causal_conv(token, state, x, weight):
    window = torch.cat([state, x[token, None]])
    return F.silu((window * weight.T).sum(0)), window[1:]


def naive_delta_rule(token, state, qkv, a, b, a_log, dt_bias):
    heads, key_dim, value_dim = state.shape
    qk, v = qkv[token, : -heads * value_dim].view(2, -1, key_dim), qkv[token, -heads * value_dim :].view(heads, -1)
    q, k = qk / (qk.square().sum(2, keepdim=True) + 1e-6).sqrt()
    decay, beta = (1 + (a[token] + dt_bias).exp()) ** -a_log.exp(), b[token].sigmoid()
    outputs, matrices = [], []
    for head in range(heads):
        own = head * len(k) // heads
        forgetting = torch.eye(key_dim) - beta[head] * k[own].outer(k[own])
        matrices.append(decay[head] * forgetting @ state[head] + beta[head] * k[own].outer(v[head]))
        outputs.append(q[own] @ matrices[-1] / key_dim**0.5)
    return torch.stack(outputs), torch.stack(matrices)


NAIVE = {kernels.causal_conv: naive_causal_conv, kernels.delta_rule: naive_delta_rule}


def naive(op, *arguments):
    """The output, and the pool afterwards."""
    *inputs, states = (x.cpu().double() for x in arguments[:-1])
    outputs = []
    for start, length, slot, is_new in arguments[-1].table.tolist():
        if is_new:
            states[slot] = 0
        for token in range(start, start + length):
            output, states[slot] = NAIVE[op](token, states[slot], *inputs)
            outputs.append(output)
        if not length:
            outputs.append(torch.zeros_like(outputs[0]))
    return torch.stack(outputs), states


def _strided(tokens, width):
    return torch.randn(tokens, width + 3)[:, 1:-2]


def _conv_inputs(tokens, dtype):
    for channels, taps in [(261, 4), (7, 2), (16, 6)]:
        yield [_strided(tokens, channels), torch.randn(channels, taps)], [], (taps - 1, channels), dtype


def _delta_inputs(tokens, dtype):
    for key_heads, heads, key_dim, value_dim in [(2, 6, 5, 3), (1, 2, 128, 70), (1, 1, 16, 32)]:
        qkv = _strided(tokens, 2 * key_heads * key_dim + heads * value_dim)
        a, b = 3 * _strided(tokens, heads), 3 * _strided(tokens, heads)
        a_log = torch.linspace(-6, 3, heads)  # from a long memory, to decays whose inverse overflows
        if heads == 1:  # One token over and over, fully written, makes the triangular system as hard as it gets.
            qkv[1:, : 2 * key_dim], b = qkv[0, : 2 * key_dim], b + 20
        qkv[tokens // 2] = 0
        yield [qkv, a, b], [a_log, torch.randn(heads)], (heads, key_dim, value_dim), torch.float32


def cases(op, dtype, device):
    """The arguments of each case. Slots have gaps between them, and hold NaN unless a row continues from them."""
    torch.manual_seed(0)
    padded = [*BATCHES[0], Row(0, 0, False), Row(0, 3, False)]
    table = torch.tensor([row.entry(at) for at, row in enumerate(padded)], dtype=torch.int32, device=device)
    batches = [(batch, kernels.StateRows(batch, device)) for batch in BATCHES]
    found = []
    for batch, rows in [*batches, (padded, kernels.FixedStateRows(table))]:
        tokens = sum(max(row.length, 1) for row in batch)
        inputs_of = _conv_inputs if op is kernels.causal_conv else _delta_inputs
        for activations, in_float32, shape, state_dtype in inputs_of(tokens, dtype):
            pool = torch.full((SLOTS, 2, *shape), torch.nan)
            pool[[row.slot for row in batch if row.length and not row.is_new], 1] = torch.randn(shape)
            inputs = [_moved(x, device, dtype) for x in activations] + [x.to(device) for x in in_float32]
            found.append((*inputs, pool.to(device, state_dtype)[:, 1], rows))
    return found


def _moved(x, device, dtype):
    """With its strides, which `to` would not keep."""
    return torch.empty_strided(x.shape, x.stride(), device=device, dtype=dtype).copy_(x)


def assert_matches_naive(version, op, dtype, device):
    tolerance = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype]
    for arguments in cases(op, dtype, device):
        expected = naive(op, *[x.clone() for x in arguments[:-1]], arguments[-1])
        output = version(*arguments)
        assert output.dtype == dtype
        for actual, wanted in zip((output.cpu(), arguments[-2].cpu()), expected, strict=True):
            assert torch.equal(actual.isnan(), wanted.isnan())
            assert (actual - wanted).nan_to_num().norm() <= tolerance * wanted.nan_to_num().norm()
