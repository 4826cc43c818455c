"""Requests that write nothing: they read scores, an embedding or probabilities off a prompt's hidden states."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_pipelines.text.decoding import Choices, Decoding, Head, Window
from omni_pipelines.text.settings import Settings


class Pooling(Decoding):
    """Cached K/V gives no hidden states, so a window starts at the next wanted token, and reuse ends before it."""

    def __init__(
        self, prompt: Sequence[int], settings: Settings, head: Head, wanted: Sequence[int], longest_window: int
    ) -> None:
        super().__init__(prompt, settings)
        self.head = head
        self.wanted = wanted  # the indexes of tokens, ascending
        self.longest_window = longest_window
        self.rows: list[Sequence[float]] = []

    @property
    def is_complete(self) -> bool:
        return len(self.rows) == len(self.wanted)

    @property
    def longest(self) -> int:
        return self.wanted[-1] + 1

    def window(self) -> Window:
        left = self.wanted[len(self.rows) :]
        start = left[0]
        rows = [at - start for at in left if at - start < self.longest_window]
        end = start + rows[-1] + 1
        return Window(start, self.tokens[start:end], context=end, logits=rows, settled=end)

    def choose(self, logits: Tensor) -> Tensor:
        return logits

    def advance(self, choices: Choices) -> None:
        self.rows += choices


class NextToken(Pooling):
    """The log probability of each of some tokens, as the one that follows the prompt."""

    def __init__(self, prompt: Sequence[int], settings: Settings, token_ids: Sequence[int]) -> None:
        super().__init__(prompt, settings, "logits", wanted=[len(prompt) - 1], longest_window=1)
        self.token_ids = torch.tensor(token_ids)

    def choose(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)[:, send(self.token_ids, logits.device)]
