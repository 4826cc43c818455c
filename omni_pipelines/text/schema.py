"""Keeps an answer within a JSON schema, through llguidance."""

from collections.abc import Collection
from typing import Any

import llguidance
import torch
from tokenizers import Tokenizer
from torch import Tensor

from omni_kernels.transfer import send

# With free whitespace, a model can write spaces until it reaches its length limit.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One request's place in its schema."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Tensor) -> None:
        """Sets the logits of the tokens that cannot come next to -inf. logits: [1, vocabulary]."""
        packed = send(torch.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=torch.uint8), logits.device)
        places = torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_allowed = (packed[:, None] >> places & 1).flatten()[: logits.shape[1]]
        logits.masked_fill_(is_allowed == 0, -torch.inf)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise ValueError(f"The answer cannot go on under `json_schema`: {_first_line(self._matcher.get_error())}")


class Schemas:
    """Keeps the index of a model's vocabulary, which takes about a second to build."""

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self._indexed: tuple[Tokenizer, llguidance.LLTokenizer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary_size,)

    def start(self, schema: str, tokenizer: Tokenizer, end_ids: Collection[int]) -> Constraint:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=_SPACING)
        matcher = llguidance.LLMatcher(self.vocabulary(tokenizer, end_ids), grammar, log_level=0)
        if matcher.is_error():
            raise ValueError(f"`json_schema` cannot be enforced: {_first_line(matcher.get_error())}")
        return Constraint(matcher)

    def vocabulary(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> llguidance.LLTokenizer:
        indexed = self._indexed
        if indexed is None or indexed[0] is not tokenizer:
            indexed = self._indexed = (tokenizer, self._index(tokenizer, end_ids))
        return indexed[1]

    def _index(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> llguidance.LLTokenizer:
        if not end_ids:
            raise ValueError("`json_schema` needs a model that has an end token.")
        size = max(self.vocabulary_size, tokenizer.get_vocab_size())
        try:
            return llguidance.LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))
        except ValueError as error:
            raise ValueError(f"`json_schema` does not go with this model's tokenizer: {error}") from None


def _first_line(message: str) -> str:
    """The rest of llguidance's message is its parser's state."""
    return message.partition("\n")[0]
