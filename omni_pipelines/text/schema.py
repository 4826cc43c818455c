"""Keeps an answer within a JSON schema or a grammar of tool calls, through llguidance."""

import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple, Self

import llguidance
import torch
from tokenizers import Tokenizer
from torch import Tensor

from omni_kernels.transfer import send
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.text import call_formats, thinking
from omni_pipelines.text.schema_trial import compiles_within_limits

# With free whitespace, a model can write spaces until it reaches its length limit.
SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance bounds the work of a mask, except within one step of a regex, which grows with the square of its length.
_MOST_PATTERN_CHARACTERS = 4000


class Grammar(NamedTuple):
    """One that is safe to compile."""

    setting: str  # which errors name
    text: str

    @classmethod
    def of_schema(cls, schema: str) -> Self:
        try:
            text = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=SPACING)
        except ValueError as error:
            raise ArgumentError("`json_schema` cannot be enforced: {}", error) from None
        return cls.checked("json_schema", text, json.loads(schema))

    @classmethod
    def checked(cls, setting: str, text: str, schemas: object) -> Self:
        """`schemas` holds the JSON schemas that the text was made from."""
        characters = sum(map(len, set(_patterns_in(schemas))))
        if characters > _MOST_PATTERN_CHARACTERS:
            raise ArgumentError(
                "`{}` has {:,} characters of patterns, and the limit is {:,}.",
                setting,
                characters,
                _MOST_PATTERN_CHARACTERS,
            )
        if not compiles_within_limits(text):
            raise ArgumentError(
                "`{}` is nested too deeply or is too large, once its references are followed. Use shorter "
                "chains of `$ref`, and fewer properties in an object.",
                setting,
            )
        return cls(setting, text)


class Constraint:
    """One request's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, setting: str) -> None:
        self._matcher = matcher
        self._setting = setting

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: Tensor) -> None:
        """Sets the logits of the tokens that cannot come next to -inf. logits: [1, vocabulary]."""
        packed = send(torch.frombuffer(bytearray(self._matcher.compute_bitmask()), dtype=torch.uint8), logits.device)
        bits = torch.arange(8, dtype=torch.uint8, device=logits.device)
        is_allowed = (packed[:, None] >> bits & 1).flatten()[: logits.shape[1]]
        logits.masked_fill_(is_allowed == 0, -torch.inf)

    def advance(self, token: int) -> None:
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            raise ArgumentError(
                "The answer cannot go on under `{}`: {}", self._setting, _first_line(self._matcher.get_error())
            )


class ConstraintAfterThought(Constraint):
    """Lets the model think freely first. The grammar starts after the tag that closes the thought."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher,
        setting: str,
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        *,
        is_thinking: bool,
    ) -> None:
        super().__init__(matcher, setting)
        self._open_id, self._close_id = map(tokenizer.token_to_id, (thinking.OPEN, thinking.CLOSE))
        if self._open_id is None or self._close_id is None:
            raise ArgumentError("`{}` cannot follow a thought, since this model has no tokens for its tags.", setting)
        # A call inside the thought would be no call, and the model would then want to end. So it closes the tag first.
        call_id = tokenizer.token_to_id(call_formats.OPEN)
        self._banned_in_thought = torch.tensor([*end_ids] if call_id is None else [*end_ids, call_id])
        self._is_thinking = is_thinking
        self._may_open = not is_thinking  # only with its first token

    def mask(self, logits: Tensor) -> None:
        if self._is_thinking:
            logits.index_fill_(1, send(self._banned_in_thought, logits.device), -torch.inf)
            return
        opening = logits[:, self._open_id].clone()
        super().mask(logits)
        if self._may_open:
            logits[:, self._open_id] = opening

    def advance(self, token: int) -> None:
        if self._is_thinking:
            self._is_thinking = token != self._close_id
        elif self._may_open and token == self._open_id:
            self._is_thinking = True
        else:
            super().advance(token)
        self._may_open = False


class Schemas:
    """Keeps the index of a model's vocabulary, which takes about a second to build."""

    def __init__(self, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self._indexed: tuple[Tokenizer, llguidance.LLTokenizer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.vocabulary_size,)

    def matcher(self, grammar: Grammar, tokenizer: Tokenizer, end_ids: Collection[int]) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self.vocabulary(tokenizer, end_ids), grammar.text, log_level=0)
        if matcher.is_error():
            raise ArgumentError("`{}` cannot be enforced: {}", grammar.setting, _first_line(matcher.get_error()))
        return matcher

    def vocabulary(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> llguidance.LLTokenizer:
        indexed = self._indexed
        if indexed is None or indexed[0] is not tokenizer:
            indexed = self._indexed = (tokenizer, self._index(tokenizer, end_ids))
        return indexed[1]

    def _index(self, tokenizer: Tokenizer, end_ids: Collection[int]) -> llguidance.LLTokenizer:
        if not end_ids:
            raise ArgumentError("`json_schema` needs a model that has an end token.")
        size = max(self.vocabulary_size, tokenizer.get_vocab_size())
        try:
            return llguidance.LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=sorted(end_ids))
        except ValueError as error:
            raise ArgumentError("`json_schema` does not go with this model's tokenizer: {}", error) from None


def _patterns_in(value: object) -> Iterator[str]:
    """Every regex, wherever it lies, since a reference can make a schema of any part."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key == "pattern" and isinstance(item, str):
                yield item
            elif key == "patternProperties" and isinstance(item, dict):
                yield from item
            elif key == "x-guidance" and isinstance(item, dict):  # llguidance's own options, such as separators
                yield from map(str, item.values())
            yield from _patterns_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _patterns_in(item)


def _first_line(message: str) -> str:
    """The rest of llguidance's message is its parser's state."""
    return message.partition("\n")[0]
