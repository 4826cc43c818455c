"""The gated delta rule (arXiv:2412.06464): attention whose whole past is one matrix for each head.

For each token, the matrix M [key, value] decays. Then it is corrected, so that it maps the token's key more nearly to
its value, and the query reads it:

    M = exp(g) M
    M = M + outer(k, beta (v - k M))
    output = q M
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_kernels.dispatch import stateful_op
from omni_kernels.state_rows import AnyStateRows, StateRows, made_up_states, read_states, write_states, zero_padding

NORM_EPS = 1e-6  # under the root of a query's or a key's length
_BLOCK = 64


class _Tokens(NamedTuple):
    """Float32 [..., tokens, size], where the size of `g` and `beta` is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # the logarithm of the decay
    beta: Tensor


@stateful_op(sample=made_up_states(3))
def delta_rule(
    qkv: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, states: Tensor, rows: AnyStateRows
) -> Tensor:
    """Returns [tokens, heads, value_dim], and updates `states`, float32 [slots, heads, key_dim, value_dim], in place.

    Args:
        qkv: [tokens, channels]: all queries, all keys, all values. A query and key head serves consecutive value heads.
        a: [tokens, heads]. g = -exp(a_log) * softplus(a + dt_bias), where those two are float32 [heads].
        b: [tokens, heads]. beta = sigmoid(b).
    """
    g = -a_log.exp() * F.softplus(a.float() + dt_bias)
    tokens = _Tokens(*_heads(qkv.float(), *states.shape[1:]), g[:, :, None], b.float().sigmoid()[:, :, None])
    if not isinstance(rows, StateRows) or rows.longest == 1:
        output, matrices = _step(tokens, read_states(states, rows.table))
        write_states(states, rows.table, matrices)
        return zero_padding(output, rows.table).to(qkv.dtype)

    outputs, start = [], 0
    for row in rows.rows:
        matrices = torch.zeros_like(states[0]) if row.is_new else states[row.slot]
        end = start + row.length
        for first in range(start, end, _BLOCK):
            block = _Tokens(*(x[first : min(first + _BLOCK, end)].transpose(0, 1) for x in tokens))
            output, matrices = _block(block, matrices)
            outputs.append(output.transpose(0, 1))
        states[row.slot] = matrices
        start = end
    return torch.cat(outputs).to(qkv.dtype)


def count_key_heads(channels: int, heads: int, key_dim: int, value_dim: int) -> int:
    return (channels - heads * value_dim) // (2 * key_dim)


def _heads(qkv: Tensor, heads: int, key_dim: int, value_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each is [tokens, heads, size]. Keys have the length 1, and queries 1 / sqrt(key_dim)."""
    key_heads = count_key_heads(qkv.shape[1], heads, key_dim, value_dim)
    qk, v = qkv.split([2 * key_heads * key_dim, heads * value_dim], 1)
    qk = qk.unflatten(1, (-1, key_dim))
    qk = qk * (qk.square().sum(2, keepdim=True) + NORM_EPS).rsqrt()
    q, k = qk.repeat_interleave(heads // key_heads, 1).chunk(2, 1)
    return q * key_dim**-0.5, k, v.unflatten(1, (heads, value_dim))


def _step(tokens: _Tokens, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """One token for each row. The tokens are [rows, heads, size], and the matrices [rows, heads, key, value]."""
    q, k, v, g, beta = tokens
    matrices = matrices * g.exp()[..., None]
    correction = beta * (v - (k[..., None] * matrices).sum(2))
    matrices = matrices + k[..., None] * correction[:, :, None]
    return (q[..., None] * matrices).sum(2), matrices


def _block(tokens: _Tokens, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Consecutive tokens of one row, as matmuls. They are [heads, tokens, size], and the matrices [heads, key, value].

    Each token's correction depends on those before it, so together they solve a triangular system.
    """
    q, k, v, g, beta = tokens
    log_kept = g.cumsum(1)  # how much of the first matrix is left at each token
    kept = log_kept.exp()
    decays = (log_kept - log_kept.mT).tril().exp().tril()  # from token j to token i. Above the diagonal it overflows.

    overlaps = beta * (k @ k.mT) * decays
    errors = beta * (v - kept * (k @ matrices))
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    output = kept * (q @ matrices) + ((q @ k.mT) * decays) @ corrections
    return output, kept[:, -1:] * matrices + (k.mT * decays[:, -1:]) @ corrections
