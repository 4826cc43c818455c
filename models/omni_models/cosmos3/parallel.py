"""The generation tower over several processes. Everything else is repeated on each, and all get the whole result.

Groups of processes take whole rows, and so guidance branches. Within a group each process has a slice of the tokens,
which it trades for a slice of the heads during attention (DeepSpeed-Ulysses, arXiv 2309.14509).
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.stack_input import StackInput
from omni_models.layers.attend import Attend, quantized
from omni_models.layers.rope import Rope
from omni_models.runtime.ranks import Ranks

RunLayers = Callable[[StackInput, list[Attend]], Tensor]


def require_divisible(config: Cosmos3Config, ranks: Ranks) -> None:
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, ranks.group_size
    kv_heads_fit = kv_heads % size == 0 or size % kv_heads == 0
    if heads % size or not kv_heads_fit:
        raise ValueError(
            f"{size} processes cannot split {heads} query and {kv_heads} K/V heads. "
            "Change their number, or `guidance_ranks`."
        )


def run_across_ranks(ranks: Ranks, run: RunLayers, inputs: StackInput) -> Tensor:
    """Gives what `run` would give for the whole input, while this process computes only its share."""
    own_rows, tokens_by_group = _rows_of_own_group(ranks, inputs)
    if ranks.group_size == 1:
        output = run(own_rows, own_rows.attends())
    else:
        output = run(_own_tokens(ranks, own_rows), _headwise_attends(ranks, own_rows))

    # A gather needs tensors of one size, so each output is padded and then cut back.
    longest = _per_rank(ranks, max(tokens_by_group))
    gathered = ranks.all_gather(_padded(output, longest)).result()
    by_group = gathered.unflatten(0, (ranks.groups, -1))  # [group, its rank, tokens, width]
    outputs = [
        group[:, : _per_rank(ranks, tokens)].flatten(0, 1)[:tokens]
        for group, tokens in zip(by_group, tokens_by_group, strict=True)
    ]
    return torch.cat(outputs)


def _rows_of_own_group(ranks: Ranks, inputs: StackInput) -> tuple[StackInput, list[int]]:
    """This group's rows, and the number of tokens that each group has."""
    branches = inputs.branches
    rows = [(index, sample) for index, branch in enumerate(branches) for sample in range(len(branch.texts))]
    bounds = [-(-len(rows) * group // ranks.groups) for group in range(ranks.groups + 1)]
    tokens_before = [0, *accumulate(branches[index].tokens for index, _ in rows)]
    tokens_by_group = [tokens_before[end] - tokens_before[start] for start, end in pairwise(bounds)]

    own = rows[bounds[ranks.group] : bounds[ranks.group + 1]]
    if not own:  # An idle group still runs one row, since sharded weights need every process.
        own = rows[:1]
    return inputs.select([row in own for row in rows]), tokens_by_group


def _own_tokens(ranks: Ranks, inputs: StackInput) -> StackInput:
    count = _per_rank(ranks, len(inputs.hidden_states))
    own = slice(ranks.rank_in_group * count, (ranks.rank_in_group + 1) * count)
    hidden_states, cos, sin = (_padded(x[own], count) for x in (inputs.hidden_states, *inputs.rope))
    return inputs._replace(hidden_states=hidden_states, rope=Rope(cos, sin))


def _headwise_attends(ranks: Ranks, inputs: StackInput) -> list[Attend]:
    """Every process has the text's whole K/V, so it only picks its own heads from that."""
    kv_heads = inputs.text[0][0].shape[1]
    first = ranks.rank_in_group * kv_heads // ranks.group_size
    own = slice(first, first + max(1, kv_heads // ranks.group_size))
    text = tuple((k[:, own], v[:, own]) for k, v in inputs.text)
    return [_Headwise(ranks, attend, len(inputs.hidden_states)) for attend in inputs._replace(text=text).attends()]


class _Headwise(NamedTuple):
    """Trades tokens for heads, attends, and trades back. Padding is cut off first, so any length is exact."""

    ranks: Ranks
    attend: Attend  # for all tokens and this process's heads
    total_tokens: int

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None) -> Tensor:
        size, own_tokens = self.ranks.group_size, len(q)
        if (copies := size // k.shape[1]) > 1:  # There are more processes than K/V heads.
            k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
        parts = [x.unflatten(1, (size, -1)).transpose(0, 1) for x in (q, k, v)]  # [rank, tokens, its heads, head_dim]
        whole = self.ranks.all_to_all(torch.cat(parts, 2)).flatten(0, 1)[: self.total_tokens]
        q, k, v = whole.split([part.shape[2] for part in parts], 1)

        mixed = _padded(self.attend(q, k, v, None), size * own_tokens)

        by_rank = self.ranks.all_to_all(mixed.unflatten(0, (size, own_tokens)))
        return quantized(by_rank.transpose(0, 1).flatten(1, 2), fp8_scale)


def _per_rank(ranks: Ranks, tokens: int) -> int:
    return -(-tokens // ranks.group_size)


def _padded(x: Tensor, tokens: int) -> Tensor:
    if len(x) == tokens:
        return x
    return F.pad(x, [0, 0] * (x.ndim - 1) + [0, tokens - len(x)])
