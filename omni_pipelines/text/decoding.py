"""What a decoding strategy is to the engine, and the plain one."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from omni_pipelines.text.sampling import Sampler

Choices = Sequence[tuple[int, float]]  # a token and its probability, for each row that `choose` returned


class Window(NamedTuple):
    """The tokens that a request wants run next."""

    start: int  # the first one's position
    ids: Sequence[int]
    context: int  # they see positions below this
    logits: Sequence[int]  # the rows whose logits it needs
    settled: int  # after the pass, the K/V below this position is final


class Decoding:
    """One request's state. The engine sees to it that `tokens` before the window have their K/V."""

    block = 1  # the attention block, to which reuse and chunks align

    def __init__(self, prompt: Sequence[int], sampler: Sampler) -> None:
        self.tokens, self.prompt_length, self.sampler = list(prompt), len(prompt), sampler

    @property
    def written(self) -> list[int]:
        """The new tokens that have no gap before them."""
        return self.tokens[self.prompt_length :]

    @property
    def draft(self) -> list[int | None]:
        """All new positions, with None for those still open."""
        return list(self.written)

    @property
    def longest(self) -> int:
        """The most positions that it will ever need."""
        return -(-(self.prompt_length + self.sampler.settings.max_new_tokens) // self.block) * self.block

    def window(self) -> Window:
        raise NotImplementedError

    def choose(self, logits: Tensor) -> Tensor:
        return self.sampler(logits, self.written)

    def advance(self, choices: Choices) -> None:
        raise NotImplementedError

    def lose_scratch(self) -> None:
        """K/V that was stored but not settled is gone."""


class Autoregressive(Decoding):
    def window(self) -> Window:
        end = len(self.tokens)
        return Window(end - 1, self.tokens[-1:], end, [0], end)

    def advance(self, choices: Choices) -> None:
        self.tokens.append(choices[0][0])
