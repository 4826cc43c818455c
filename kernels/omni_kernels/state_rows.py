"""The rows of a forward pass through recurrent layers. Each row has a slot in a pool of states, and updates it."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.dispatch import Sample
from omni_kernels.transfer import send

_CHECKED_ROWS = 4  # A check copies the states several times, and one is megabytes.
_CHECKED_TOKENS = 200


class StateRow(NamedTuple):
    """A run of tokens. No two rows of a forward pass have the same slot."""

    length: int
    slot: int
    is_new: bool  # It starts from zeros. Its slot is not read, and may hold NaN.

    def entry(self, start: int) -> list[int]:
        """The row's line in the table."""
        return [start, self.length, self.slot, int(self.is_new)]


class StateRows:
    """Packed rows of one token or more. Built once, used by every layer."""

    def __init__(self, rows: Sequence[StateRow], device: torch.device) -> None:
        self.rows = rows
        self.device = device
        self.lengths = [row.length for row in rows]
        self.longest = max(self.lengths)
        self.variant = ("packed", self.longest == 1)  # Decoding has kernels of its own.

    @cached_property
    def table(self) -> Tensor:
        starts = accumulate(self.lengths, initial=0)
        table = [row.entry(start) for row, start in zip(self.rows, starts, strict=False)]
        return send(torch.tensor(table, dtype=torch.int32), self.device)


class FixedStateRows(NamedTuple):
    """A decode batch described only by a table on the device, so that a CUDA graph can replay it.

    Row i has token i. A row of length 0 is padding, which gives zeros and changes no slot. The first row is real.
    """

    table: Tensor

    @property
    def longest(self) -> int:
        return 1

    @property
    def variant(self) -> str:
        return "fixed"


AnyStateRows = StateRows | FixedStateRows


def read_states(states: Tensor, table: Tensor) -> Tensor:
    """A copy of the state from which each row starts."""
    _, _, slots, is_new = table.unbind(1)
    return torch.where(_by_row(is_new == 1, states), 0, states[slots])


def write_states(states: Tensor, table: Tensor, updated: Tensor) -> None:
    """Padding writes the first row's state once more, so no shape depends on the table's values."""
    _, lengths, slots, _ = table.unbind(1)
    sources = torch.arange(len(table), device=table.device) * lengths
    states[slots[sources]] = updated[sources]


def zero_padding(output: Tensor, table: Tensor) -> Tensor:
    return torch.where(_by_row(table[:, 1] == 0, output), 0, output)


def _by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))


def made_up_states(count: int) -> Sample:
    """For checking a twin: a few tokens in a small pool of their own, which holds varied values.

    The op's first `count` arguments have a row for each token.
    """

    def sample(args: tuple) -> tuple:
        *inputs, states, rows = args
        tokens = min(len(inputs[0]), _CHECKED_ROWS if rows.longest == 1 else _CHECKED_TOKENS)
        shortened = [x[:tokens] for x in inputs[:count]]
        values = torch.arange(_CHECKED_ROWS * states[0].numel(), device=states.device).sin()
        pool = values.view(_CHECKED_ROWS, *states.shape[1:]).to(states.dtype)
        return *shortened, *inputs[count:], pool, _made_up_rows(rows, tokens, states.device)

    return sample


def _made_up_rows(like: AnyStateRows, tokens: int, device: torch.device) -> AnyStateRows:
    """Rows that take the same kernel. Every other one starts from zeros."""
    lengths = [1] * tokens if like.longest == 1 else [tokens - tokens // 3, tokens // 3]
    own = [StateRow(length, _CHECKED_ROWS - 1 - at, at % 2 == 1) for at, length in enumerate(lengths) if length]
    rows = StateRows(own, device)
    return rows if isinstance(like, StateRows) else FixedStateRows(rows.table)
