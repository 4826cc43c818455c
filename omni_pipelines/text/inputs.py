"""Texts and chats to token ids. In a chat, only the template can write control tokens."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any, Self
from uuid import uuid4

from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast
from transformers.utils import get_json_schema

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.text import call_formats, thinking
from omni_pipelines.text.call_formats import CallFormat
from omni_pipelines.text.messages import Chat, is_tool_result, with_data_as_json, with_text_content
from omni_pipelines.text.token_cache import TextSplitter, TokenizationCache, TokenizationCacheConfig, TokenizationStats

CacheSwitch = bool | TokenizationCacheConfig
_FRAMING = re.compile(r"<[|｜].+[|｜]>|</?tool_response>")  # Some tokenizers do not mark these as special.
_REPLY_TAGS = (thinking.OPEN, thinking.CLOSE, call_formats.OPEN, call_formats.CLOSE)
_MOST_CHECKED_CHATS = 1024


class InputProcessor:
    """Tokenizes texts and chats. Pass a subclass as `input_processor` to change how.

    A subclass gets the tokenization cache only if it sets `supports_tokenization_cache = True` itself. The processor
    works on private copies of the tokenizer, so neither threads nor settings ever change yours.
    """

    supports_tokenization_cache = True  # Each subclass must set this itself, since it may tokenize differently.

    def __init__(self, tokenizer: PreTrainedTokenizerFast, enable_tokenization_cache: CacheSwitch = False) -> None:
        if not isinstance(enable_tokenization_cache, CacheSwitch):
            raise TypeError("`enable_tokenization_cache` should be True, False or a TokenizationCacheConfig.")
        self.tokenizer = tokenizer
        self.switch = enable_tokenization_cache
        self.cache: TokenizationCache | None = None
        self._salt: str | None = None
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
        # Tokens that frame a turn are escaped in every message. Plain tags such as <think> open no turn, and people
        # type them on purpose. Tools and documents bring other people's text, so they can write no tag at all.
        special = {token.content for token in self._added.values() if token.special}
        framing = [token for token in self._longest_first if token in special or _FRAMING.fullmatch(token)]
        self._typed = _first_character_of(framing)
        self._typed_by_tools = _first_character_of(self._longest_first)
        self._typed_beside_tools = _first_character_of([*framing, call_formats.OPEN, call_formats.CLOSE])
        turn_marks = [token for token in framing if token not in _REPLY_TAGS]
        self._turn_mark = re.compile(_any_of(turn_marks))
        self._turn_mark_ids = {self.control_ids[token] for token in turn_marks}
        self._checked_chats: set[int] = set()  # a hash for each kind of chat
        self._samples: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer, self.switch)  # A copy starts with an empty cache.

    def current(self, tokenizer: PreTrainedTokenizerFast) -> Self:
        """This one, or a new one if the tokenizer was replaced or got more tokens."""
        same = tokenizer is self.tokenizer and len(tokenizer.added_tokens_decoder) == len(self._added)
        return self if same else type(self)(tokenizer, self.switch)

    def salted(self, cache_salt: str | None) -> Self:
        """A view of this one that shares cached pieces only with equal salts, since a hit shows in the timing."""
        if self.cache is None or cache_salt is None:
            return self
        view = object.__new__(type(self))
        vars(view).update(vars(self), raw=self.raw, _plain=self._plain, _salt=cache_salt)
        return view

    @property
    def stats(self) -> TokenizationStats | None:
        return self.cache.stats if self.cache else None

    @property
    def response_fields(self) -> dict[str, Any]:
        """Those of the tokenizer's own response template, which says how the model marks a reply's parts."""
        return (self.tokenizer.response_template or {}).get("fields", {})

    @cached_property
    def raw(self) -> TextSplitter:
        return TextSplitter(self._copy())

    @cached_property
    def vocabulary_size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _plain(self) -> TextSplitter:
        """A tokenizer that reads control tokens as ordinary text."""
        tokenizer = self._copy()
        tokenizer.add_special_tokens(self._longest_first)
        tokenizer.encode_special_tokens = True
        return TextSplitter(tokenizer)

    def _copy(self) -> Tokenizer:
        # Decoding leaves out special tokens, and without its tags a thought or a call would run into the answer.
        parts = [self.response_fields.get(name) for name in ("reasoning_content", "thinking", "tool_calls")]
        described = str(parts).replace("\\", "")  # A pattern has its tags escaped.
        tags = [*_REPLY_TAGS, *(token for token in self.control_ids if token in described)]
        special_tag = rf'("content":"(?:{_any_of(tags)})",[^}}]*"special":)true'
        serialized = re.sub(special_tag, r"\1false", self.tokenizer.backend_tokenizer.to_str())
        # A SentencePiece decoder strips a text's first space, but what we decode continues a prompt.
        serialized = serialized.replace('"Strip","content":" ","start":1', '"Strip","content":" ","start":0')
        tokenizer = Tokenizer.from_str(serialized)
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
            raise ArgumentError("`max_length` should be above {} (got {}).", added, max_length)
        if self.cache:
            self.cache.bypass()
        encoding = tokenizer.encode(_encodable(text), add_special_tokens=False)
        if max_length is not None:
            encoding.truncate(max_length - added, direction=self.tokenizer.truncation_side)
        return tokenizer.post_process(encoding, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Chat, **template_options: Any) -> list[int]:
        """The ids of `apply_chat_template`, except that `<|im_end|>` typed in a message stays ten characters."""
        if self.tokenizer.chat_template is None:
            raise ValueError("This model has no chat template. Pass a string, not messages.")
        # This marker goes inside each typed control token, so that only the template's own match after rendering.
        marker = uuid4().hex
        verbatim: dict[str, str] = {}  # by the placeholder that stands for it until the chat is rendered
        chat = [with_text_content(message, verbatim) for message in messages]
        has_data = any(not isinstance(message["content"], str) for message in chat)
        if has_data and not self._writes_data(template_options.get("chat_template")):
            chat = list(map(with_data_as_json, chat))
        typed = self._typed_beside_tools if template_options.get("tools") else self._typed
        escaped = [self._escaped(message, typed, marker) for message in chat]
        options = {"add_generation_prompt": not template_options.get("continue_final_message")}
        for name, value in template_options.items():
            if name == "tools" and value:
                value = [get_json_schema(tool) if callable(tool) else tool for tool in value]
            is_for_template = name == "chat_template" or name.endswith("_token")
            options[name] = value if is_for_template else _escape(value, self._typed_by_tools, marker)
        rendered = self._render(escaped, options)
        if verbatim:
            rendered = re.sub(_any_of(list(verbatim)), lambda mark: verbatim[mark[0]], rendered)
        if options.get("enable_thinking") is False and thinking.ends_in_thought(self._turn_mark.split(rendered)[-1]):
            rendered = thinking.with_thought_closed(rendered)  # Some templates open one whatever they are told.
        self._require_every_message(chat, options)
        if marker not in rendered:
            return self._ids(self.raw, rendered)
        ids = []
        for index, span in enumerate(self._control.split(rendered)):
            if index % 2:  # `split` alternates between text and control tokens.
                ids.append(self.control_ids[span])
            elif span:
                ids += self._ids(self._plain, span.replace(marker, ""))
        return ids

    def last_turn_start(self, ids: Sequence[int]) -> int:
        """The index after the last token that frames a turn, or 0."""
        return len(ids) - len(list(takewhile(lambda token: token not in self._turn_mark_ids, reversed(ids))))

    def ends_in_thought(self, ids: Sequence[int]) -> bool:
        """Whether the text that follows these ids starts inside a thought."""
        last_turn = ids[self.last_turn_start(ids) :]
        return thinking.ends_in_thought(self.raw.tokenizer.decode(last_turn))

    def call_format(self, chat_template: str | None = None) -> CallFormat | None:
        """How the chat template writes a tool call, if it is in a way that we know."""
        return call_formats.format_of(self._rendered_sample(call_formats.SAMPLE_CHAT, chat_template))

    def _writes_data(self, chat_template: str | None) -> bool:
        """Whether the template writes a tool's result that is a dict. Qwen3-VL's leaves it out without an error."""
        result = {"role": "tool", "content": {"key": "sample_result"}}
        return "sample_result" in self._rendered_sample([*call_formats.SAMPLE_CHAT, result], chat_template)

    def _rendered_sample(self, chat: Chat, chat_template: str | None) -> str:
        key = repr((chat, chat_template or self.tokenizer.chat_template))
        if key not in self._samples:
            options = {"tools": [call_formats.SAMPLE_TOOL], "chat_template": chat_template}
            try:
                self._samples[key] = self._render(chat, options)
            except ValueError:  # There is no template, or it refuses this chat.
                self._samples[key] = ""
        return self._samples[key]

    def _escaped(self, message: Mapping[str, Any], typed: re.Pattern[str], marker: str) -> dict[str, Any]:
        """`typed` is for what a person wrote. A call's arguments may quote a tool, so they count as its text."""
        is_result = is_tool_result(message)
        return {
            key: _escape(value, self._typed_by_tools if is_result or key == "tool_calls" else typed, marker)
            for key, value in message.items()
        }

    def _render(self, messages: Chat, options: Mapping[str, Any]) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}.") from None

    def _require_every_message(self, messages: Chat, options: Mapping[str, Any]) -> None:
        """Renders the chat with a mark in place of each text, once for each kind of chat."""
        roles = [message["role"] for message in messages]
        template = options.get("chat_template") or self.tokenizer.chat_template
        extras = tuple(name for name in ("tools", "documents") if options.get(name))
        has_calls = any(message.get("tool_calls") for message in messages)
        transitions = frozenset(pairwise([None, *roles, None]))
        kind = hash((repr(template), extras, has_calls, transitions, len(roles).bit_length()))
        if kind in self._checked_chats:
            return
        marked, marks = list(messages), {}
        for index, message in enumerate(messages):
            if not message.get("tool_calls"):  # Many templates leave out the text beside a call.
                marks[index] = uuid4().hex
                marked[index] = {**message, "content": marks[index]}
        rendered = self._render(marked, options)
        for index, mark in marks.items():
            if mark not in rendered.lower():
                raise ValueError(
                    f"The model's chat template drops message {index + 1}, whose role is {roles[index]!r}."
                )
        for name in extras:
            if self._render(marked, {**options, name: None}) == rendered:
                raise ArgumentError("The model's chat template drops `{}`, which it was not written for.", name)
        if has_calls and self._render([_without_calls(message) for message in marked], options) == rendered:
            raise ArgumentError("The model's chat template drops `tool_calls`, which it was not written for.")
        if len(self._checked_chats) >= _MOST_CHECKED_CHATS:  # A server's clients may make up any roles.
            self._checked_chats.clear()
        self._checked_chats.add(kind)

    def _ids(self, splitter: TextSplitter, text: str) -> list[int]:
        if self.cache:
            return self.cache.encode(splitter, _encodable(text), self._salt)
        return splitter.ids(_encodable(text))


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


def _without_calls(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("The text holds half of a character (a lone surrogate).") from None
    return text
