"""The generation tower over several processes. All else is repeated on each, and all get the whole result.

Groups of processes take whole rows, and so guidance branches. Within a group each process has a slice of the tokens,
which it trades for a slice of the heads during attention (DeepSpeed-Ulysses, arXiv 2309.14509).
"""

from collections.abc import Callable
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.media_attention import MediaAttention, StackInput, quantized
from omni_models.decoder import Rope
from omni_models.ranks import Ranks


def require_divisible(config: Cosmos3Config, ranks: Ranks) -> None:
    heads, kv_heads, size = config.num_attention_heads, config.num_key_value_heads, ranks.group_size
    if heads % size or (kv_heads % size and size % kv_heads):
        raise ValueError(
            f"{size} processes cannot split {heads} query and {kv_heads} K/V heads. "
            "Change their number, or `guidance_ranks`."
        )


def run_shared(ranks: Ranks, run: Callable[[StackInput], Tensor], inputs: StackInput) -> Tensor:
    """What `run(inputs)` gives."""
    branches = inputs.attend.branches
    rows = [(place, sample) for place, branch in enumerate(branches) for sample in range(len(branch.texts))]
    ends = [-(-len(rows) * group // ranks.groups) for group in range(ranks.groups + 1)]
    tokens_before = [0, *accumulate(branches[place].tokens for place, _ in rows)]
    counts = [tokens_before[end] - tokens_before[start] for start, end in pairwise(ends)]
    own = rows[ends[ranks.group] : ends[ranks.group + 1]] or rows[:1]  # sharded weights need an idle group too
    inputs = inputs.select([[sample for at, sample in own if at == place] for place in range(len(branches))])

    output = run(inputs if ranks.group_size == 1 else _own_slice(ranks, inputs))

    gathered = ranks.gather(_padded(output, -(-max(counts) // ranks.group_size))).result()
    groups = zip(gathered.unflatten(0, (ranks.groups, -1)), counts, strict=True)
    return torch.cat([group[:, : -(-count // ranks.group_size)].flatten(0, 1)[:count] for group, count in groups])


def _own_slice(ranks: Ranks, inputs: StackInput) -> StackInput:
    total = len(inputs.hidden_states)
    each = -(-total // ranks.group_size)
    own = slice(ranks.place * each, (ranks.place + 1) * each)
    hidden_states, cos, sin = (_padded(x[own], each) for x in (inputs.hidden_states, *inputs.rope))
    return StackInput(hidden_states, Rope(cos, sin), _HeadwiseAttention(ranks, inputs.attend, total))


class _HeadwiseAttention(MediaAttention):
    """Padding is cut off before attention, so any number of tokens is exact. The text's K/V never travels."""

    def __init__(self, ranks: Ranks, whole: MediaAttention, total: int) -> None:
        kv_heads = whole.text[0][0].shape[1]
        self.ranks, self.total, self.copies = ranks, total, max(1, ranks.group_size // kv_heads)
        first = ranks.place * kv_heads // ranks.group_size
        own = slice(first, first + max(1, kv_heads // ranks.group_size))
        text = tuple((k[:, own], v[:, own]) for k, v in whole.text)
        super().__init__(text, whole.branches, whole.fp8_products, whole.backend)

    def __call__(self, index: int, q: Tensor, k: Tensor, v: Tensor, fp8_scale: Tensor | None = None) -> Tensor:
        size, each = self.ranks.group_size, len(q)
        if self.copies > 1:  # more processes than K/V heads
            k, v = k.repeat_interleave(self.copies, 1), v.repeat_interleave(self.copies, 1)
        parts = [x.unflatten(1, (size, -1)).transpose(0, 1) for x in (q, k, v)]  # [rank, tokens, its heads, head_dim]
        whole = self.ranks.exchange(torch.cat(parts, 2)).flatten(0, 1)[: self.total]
        mixed = super().__call__(index, *whole.split([part.shape[2] for part in parts], 1))
        by_rank = self.ranks.exchange(_padded(mixed, size * each).unflatten(0, (size, each)))
        return quantized(by_rank.transpose(0, 1).flatten(1, 2), fp8_scale)


def _padded(x: Tensor, tokens: int) -> Tensor:
    return x if len(x) == tokens else F.pad(x, [0, 0] * (x.ndim - 1) + [0, tokens - len(x)])
