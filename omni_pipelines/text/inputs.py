"""Texts and chats to token ids. In a chat, only the template can write control tokens."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self
from uuid import uuid4

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from omni_pipelines.text.token_cache import Cutter, TokenizationCache, TokenizationCacheConfig, TokenizationStats

CacheSwitch = bool | TokenizationCacheConfig


class InputProcessor:
    """Works on private copies of the tokenizer, so that neither threads nor settings ever change the user's."""

    supports_tokenization_cache = True  # Each subclass must set this itself, since it may tokenize differently.

    def __init__(self, tokenizer: PreTrainedTokenizerFast, enable_tokenization_cache: CacheSwitch = False) -> None:
        if not isinstance(enable_tokenization_cache, CacheSwitch):
            raise TypeError("`enable_tokenization_cache` should be True, False or a TokenizationCacheConfig.")
        self.tokenizer = tokenizer
        self.switch = enable_tokenization_cache
        self.cache: TokenizationCache | None = None
        if self.switch and not vars(type(self)).get("supports_tokenization_cache"):
            warnings.warn(f"{type(self).__name__} does not support the tokenization cache, so it is off.", stacklevel=2)
        elif self.switch:
            config = TokenizationCacheConfig() if self.switch is True else self.switch
            self.cache = TokenizationCache(config)
        self._added = tokenizer.added_tokens_decoder
        # Tags such as Qwen's <think> steer the model too, though they are not marked special.
        self.control_ids = {
            token.content: index
            for index, token in self._added.items()
            if token.special or re.fullmatch(r"<.+>", token.content)
        }
        self._longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control = re.compile(f"({_any_of(self._longest_first)})")
        # Control tokens typed in a message are escaped. The assistant's own tags, such as </think>, are left alone.
        special = [token.content for token in self._added.values() if token.special]
        self._typed = _first_character_of(self._longest_first)
        self._typed_by_model = _first_character_of(special)

    def current(self, tokenizer: PreTrainedTokenizerFast) -> Self:
        """This one, or a new one if the tokenizer was replaced or got more tokens."""
        same = tokenizer is self.tokenizer and len(tokenizer.added_tokens_decoder) == len(self._added)
        return self if same else type(self)(tokenizer, self.switch)

    @property
    def stats(self) -> TokenizationStats | None:
        return self.cache.stats if self.cache else None

    @cached_property
    def raw(self) -> Cutter:
        return Cutter(self._copy())

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _plain(self) -> Cutter:
        """A tokenizer that reads control tokens as ordinary text."""
        tokenizer = self._copy()
        tokenizer.add_special_tokens(self._longest_first)
        tokenizer.encode_special_tokens = True
        return Cutter(tokenizer)

    def _copy(self) -> Tokenizer:
        tokenizer = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = False
        return tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True, max_length: int | None = None) -> list[int]:
        """The ids of `tokenizer.encode`, where a control token in the text is that token."""
        tokenizer = self.raw.tokenizer
        added = tokenizer.num_special_tokens_to_add(False) if add_special_tokens else 0
        if not added and max_length is None:
            return self._ids(self.raw, text)
        if max_length is not None and max_length <= added:
            raise ValueError(f"`max_length` should be above {added} (got {max_length}).")
        if self.cache:
            self.cache.bypass()
        encoding = tokenizer.encode(_encodable(text), add_special_tokens=False)
        if max_length is not None:
            encoding.truncate(max_length - added, direction=self.tokenizer.truncation_side)
        return tokenizer.post_process(encoding, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **template_options: Any) -> list[int]:
        """The ids of `apply_chat_template`, except that `<|im_end|>` typed in a message stays ten characters."""
        if self.tokenizer.chat_template is None:
            raise ValueError("This model has no chat template. Pass a string, not messages.")
        # This marker goes inside each typed control token, so that only the template's own match after rendering.
        marker = uuid4().hex
        escaped = []
        for message in map(_as_text, messages):
            typed = self._typed_by_model if message["role"] == "assistant" else self._typed
            escaped.append(_escape(message, typed, marker))
        options = {"add_generation_prompt": not template_options.get("continue_final_message")} | template_options
        try:
            rendered = self.tokenizer.apply_chat_template(escaped, tokenize=False, **options)
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None
        if marker not in rendered:
            return self._ids(self.raw, rendered)
        ids = []
        for index, span in enumerate(self._control.split(rendered)):
            if index % 2:  # `split` alternates between text and control tokens.
                ids.append(self.control_ids[span])
            elif span:
                ids += self._ids(self._plain, span.replace(marker, ""))
        return ids

    def _ids(self, cutter: Cutter, text: str) -> list[int]:
        if self.cache:
            return self.cache.encode(cutter, _encodable(text))
        return cutter.tokenizer.encode(_encodable(text), add_special_tokens=False).ids


def _any_of(tokens: Sequence[str]) -> str:
    return "|".join(map(re.escape, tokens)) or "(?!)"


def _first_character_of(tokens: Sequence[str]) -> re.Pattern[str]:
    """Matches the first character of every occurrence of the tokens, overlapping ones too."""
    return re.compile(f"(?={_any_of(tokens)}).", re.S)


def _escape(value: Any, typed: re.Pattern[str], marker: str) -> Any:
    """Insert `marker` after each match of `typed`, in every string of a nested value."""
    if isinstance(value, str):
        return typed.sub(lambda match: match[0] + marker, value)
    if isinstance(value, Mapping):
        return {_escape(key, typed, marker): _escape(item, typed, marker) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, typed, marker) for item in value]
    return value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("The text holds half of a character (a lone surrogate).") from None
    return text


def _as_text(message: Any) -> Mapping[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"A message should be a dict with a `role` and a `content` (got {ascii(message)[:60]}).")
    content = message.get("content")
    if isinstance(content, str) or (content is None and "tool_calls" in message):
        return message
    if not isinstance(content, list) or not all(isinstance(part, Mapping) and "text" in part for part in content):
        raise ValueError("A message's `content` should be text. Pictures and clips are not read.")
    return {**message, "content": "".join(part["text"] for part in content)}
