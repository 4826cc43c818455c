"""The interface between the engine and a decoding strategy, and autoregressive decoding."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from omni_pipelines.text.sampling import Sampler
from omni_pipelines.text.schema import Constraint
from omni_pipelines.text.settings import Settings

Choices = Sequence[Sequence[float]]  # the rows that `choose` returned, on the host
Head = Literal["logits", "scores", "embeddings"]  # the model's method that a request reads


class TokenLogprobs(NamedTuple):
    """Natural logarithms of the model's own probabilities, before temperature, penalties and a schema."""

    token_id: int
    """The generated token."""
    logprob: float
    """Its log probability."""
    top: dict[int, float]
    """The log probabilities of the likeliest tokens by id, in descending order."""


class Window(NamedTuple):
    """The tokens that a request wants run next."""

    start: int  # the first one's position
    ids: Sequence[int]
    context: int  # the tokens attend to positions below this
    logits: Sequence[int]  # the rows whose logits it needs
    settled: int  # after the forward pass, the K/V below this position is final


class Decoding:
    """One request's decoding state. The engine prefills the `tokens` that come before the window.

    A token of an image is its cache key here, which `untagged` turns into the id.
    """

    block = 1  # the attention block size. Prefix reuse and prefill chunks are aligned to it.
    head: Head = "logits"

    def __init__(self, prompt: Sequence[int], settings: Settings) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.settings = settings
        self.logprobs: list[TokenLogprobs] | None = None if settings.logprobs is None else []

    @property
    def written(self) -> list[int]:
        """The generated tokens, up to the first position that is still open."""
        return self.tokens[self.prompt_length :]

    @property
    def draft(self) -> list[int | None]:
        """All new positions, with None for those still open."""
        return list(self.written)

    @property
    def is_complete(self) -> bool:
        """Whether it has ended by itself, without a stop token or the length limit."""
        return False

    @property
    def longest(self) -> int:
        """The most positions that the request can need, rounded up to whole blocks."""
        positions = self.prompt_length + self.settings.max_new_tokens
        blocks = -(-positions // self.block)
        return blocks * self.block

    def window(self) -> Window:
        raise NotImplementedError

    def choose(self, logits: Tensor) -> Tensor:
        """From the head's rows to the float32 rows that go to the host."""
        raise NotImplementedError

    def advance(self, choices: Choices) -> None:
        raise NotImplementedError

    def lose_scratch(self) -> None:
        """Called when K/V that was stored but not yet final is lost, as after a preemption."""


class Autoregressive(Decoding):
    def __init__(self, prompt: Sequence[int], sampler: Sampler, constraint: Constraint | None = None) -> None:
        super().__init__(prompt, sampler.settings)
        self.sampler = sampler
        self.constraint = constraint

    @property
    def is_complete(self) -> bool:
        return self.constraint is not None and self.constraint.is_complete

    def window(self) -> Window:
        end = len(self.tokens)
        return Window(start=end - 1, ids=self.tokens[-1:], context=end, logits=[0], settled=end)

    def choose(self, logits: Tensor) -> Tensor:
        """A token and its score. With `logprobs`, then its log probability, the top ids and their log probabilities."""
        count = self.settings.logprobs
        logprobs = None if count is None else logits.log_softmax(1)
        if self.constraint is not None:
            self.constraint.mask(logits)
        chosen = self.sampler(logits, self.written)
        if logprobs is None:
            return chosen
        top, top_ids = logprobs.topk(count or 0)
        return torch.cat([chosen, logprobs.gather(1, chosen[:, :1].long()), top_ids.float(), top], 1)

    def advance(self, choices: Choices) -> None:
        token, rest = int(choices[0][0]), choices[0][2:]
        if self.constraint is not None:
            self.constraint.advance(token)
        if self.logprobs is not None:
            count = len(rest) // 2
            top = dict(zip(map(int, rest[1 : 1 + count]), rest[1 + count :], strict=True))
            self.logprobs.append(TokenLogprobs(token, rest[0], top))
        self.tokens.append(token)
