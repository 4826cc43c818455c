"""The interface between the engine and a decoding strategy, and autoregressive decoding."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from omni_pipelines.text.sampling import Sampler

Choices = Sequence[tuple[int, float]]  # a token and its probability, for each row that `choose` returned


class Window(NamedTuple):
    """The tokens that a request wants run next."""

    start: int  # the first one's position
    ids: Sequence[int]
    context: int  # the tokens attend to positions below this
    logits: Sequence[int]  # the rows whose logits it needs
    settled: int  # after the pass, the K/V below this position is final


class Decoding:
    """One request's decoding state. The engine prefills the `tokens` that come before the window."""

    block = 1  # the attention block size. Prefix reuse and prefill chunks are aligned to it.

    def __init__(self, prompt: Sequence[int], sampler: Sampler) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampler = sampler

    @property
    def written(self) -> list[int]:
        """The generated tokens, up to the first position that is still open."""
        return self.tokens[self.prompt_length :]

    @property
    def draft(self) -> list[int | None]:
        """All new positions, with None for those still open."""
        return list(self.written)

    @property
    def longest(self) -> int:
        """The most positions that the request can need, rounded up to whole blocks."""
        positions = self.prompt_length + self.sampler.settings.max_new_tokens
        blocks = -(-positions // self.block)
        return blocks * self.block

    def window(self) -> Window:
        raise NotImplementedError

    def choose(self, logits: Tensor) -> Tensor:
        return self.sampler(logits, self.written)

    def advance(self, choices: Choices) -> None:
        raise NotImplementedError

    def lose_scratch(self) -> None:
        """Called when K/V that was stored but not yet final is lost, as after a preemption."""


class Autoregressive(Decoding):
    def window(self) -> Window:
        end = len(self.tokens)
        return Window(start=end - 1, ids=self.tokens[-1:], context=end, logits=[0], settled=end)

    def advance(self, choices: Choices) -> None:
        token, _ = choices[0]
        self.tokens.append(token)
