"""Takes a reply apart as it is written, into its thought, its answer and its tool calls.

transformers' `ResponseParser` finds the parts. It would raise at a malformed call and accept one that is cut off, so
it is asked only where each call lies. A call is then parsed alone, and stays in the answer as text if that fails.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock
from typing import Any, NamedTuple
from uuid import uuid4

from tokenizers import Tokenizer
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from omni_pipelines.text import call_formats, thinking
from omni_pipelines.text.call_formats import parse_calls, template_of
from omni_pipelines.text.tools import Json

# A sentence that only mentions the tag opens no thought.
_THOUGHT = {"open_pattern": rf"\A\s*{thinking.OPEN}", "close": thinking.CLOSE}
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class ReplyParts(NamedTuple):
    thought: str
    answer: str
    tool_calls: tuple[Json, ...] = ()

    @property
    def message(self) -> Json:
        """In the form that chat templates read."""
        message: Json = {"role": "assistant", "content": self.answer}
        if self.thought:
            message["reasoning_content"] = self.thought
        if self.tool_calls:
            message["tool_calls"] = list(self.tool_calls)
        return message


@dataclass(frozen=True)
class CallSyntax:
    """Which calls a reply may hold, and how they are written."""

    tags: Json  # a response template's field that finds a call
    field: Json  # one that parses it
    tools: Sequence[Json]  # each with its name, and the types to cast its arguments to
    tokenizer: Tokenizer
    ends_reply: bool  # whether the first call is the last

    def parse(self, text: str) -> list[Json]:
        calls = parse_calls(text, self.field, self.tools)
        names = {tool["name"] for tool in self.tools}
        if any(call["name"] not in names for call in calls):
            return []
        return [{"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": call} for call in calls]


class _TagTokens:
    """Finds where a reply has the token that opens a call. It decodes each token once, however many calls there are."""

    def __init__(self, calls: CallSyntax) -> None:
        self._tokenizer = calls.tokenizer
        has_usual_tag = calls.tags.get("open") == call_formats.OPEN
        self._tag_id = calls.tokenizer.token_to_id(call_formats.OPEN) if has_usual_tag else None
        self._starts: set[int] = set()  # in characters
        self._searched = self._last_index = self._last_start = 0

    def is_spelled(self, start: int, token_ids: Sequence[int]) -> bool:
        """Whether the tag at this character is made of ordinary tokens, as when the model quotes a tool's result."""
        if self._tag_id is None:
            return False
        for index in range(self._searched, len(token_ids)):
            if token_ids[index] == self._tag_id:
                self._last_start += len(self._tokenizer.decode(token_ids[self._last_index : index]))
                self._last_index = index
                self._starts.add(self._last_start)
            self._searched = index + 1
        return start not in self._starts


class ReplyReader:
    """What may still become a tag, a call or the space before one is held back, so that the parts only ever grow."""

    def __init__(
        self, *, starts_in_thought: bool = False, thought: Json | None = None, calls: CallSyntax | None = None
    ) -> None:
        """`thought` is the field of a tokenizer's own response template."""
        fields = {"thought": _delimiters(thought or _THOUGHT), "answer": {}}
        if calls is not None:
            fields["call"] = _delimiters(calls.tags)
        self.calls = calls
        self._tag_tokens = None if calls is None else _TagTokens(calls)
        self._template = load_response_template(template_of(fields))
        self._parser = ResponseParser(self._template, prefix="")
        self._lock = Lock()  # The engine reads too, if a call ends the reply.
        self._prefix = f"{thinking.OPEN}\n" if starts_in_thought else ""
        self._text = ""  # all that the parser has been given
        self._position = self._call_start = 0  # in that text
        self._thought = self._answer = ""
        self._tool_calls: list[Json] = []
        self._follows_tag = self._is_whole = False

    def read(self, text: str, token_ids: Sequence[int] = (), *, is_whole: bool = True) -> ReplyParts:
        """`text` is all of the reply so far."""
        with self._lock:
            if not self._is_whole:
                for event in self._events(self._prefix + text, is_whole):
                    self._take(event, token_ids)
            return self._parts()

    def _events(self, text: str, is_whole: bool) -> list[Json]:
        new_text = text[len(self._text) :]
        self._text += new_text
        self._is_whole = is_whole
        events = self._parser.feed(new_text)
        return events + self._parser.finalize()[1] if is_whole else events

    def _take(self, event: Json, token_ids: Sequence[int]) -> None:
        """Events leave out the tags, so their patterns are matched again to keep the position."""
        name = event["field"]
        field = self._template.fields[name]
        if event["type"] == "region_chunk":
            self._position += len(event["text"])
            if name == "thought":
                self._thought += event["text"]
            elif name == "answer":
                self._add_to_answer(event["text"])
        elif name == "answer":
            return
        elif event["type"] == "region_open":
            self._call_start = self._position
            self._position = field.open_re.match(self._text, self._position).end()
            self._follows_tag |= name == "thought"
        else:
            closing = field.close_re and field.close_re.match(self._text, self._position)
            self._position = closing.end() if closing else self._position
            if name == "call":
                self._end_call(token_ids, is_closed=bool(closing))

    def _end_call(self, token_ids: Sequence[int], *, is_closed: bool) -> None:
        assert self.calls is not None and self._tag_tokens is not None
        text = self._text[self._call_start : self._position]
        ending = "" if is_closed else self._closing_token(token_ids)
        is_spelled = self._tag_tokens.is_spelled(self._call_start - len(self._prefix), token_ids)
        if ending is not None and not is_spelled and (calls := self.calls.parse(text + ending)):
            self._tool_calls += calls
            self._follows_tag = True
        else:
            self._add_to_answer(text)

    def _closing_token(self, token_ids: Sequence[int]) -> str | None:
        """Some formats close a call with the token that ends the reply, which the text leaves out."""
        assert self.calls is not None
        decode, closing = self.calls.tokenizer.decode, self._template.fields["call"].close_re
        last = decode(token_ids[-1:], skip_special_tokens=False)
        if closing is None:
            is_end_token = bool(last) and not decode(token_ids[-1:])
            return "" if is_end_token else None
        return last if closing.fullmatch(last) else None

    def _add_to_answer(self, text: str) -> None:
        is_first = self._follows_tag and not self._answer.strip()
        self._answer = text.lstrip() if is_first else self._answer + text

    def _parts(self) -> ReplyParts:
        may_precede_call = self.calls is not None and not self._is_whole
        answer = self._answer.rstrip() if self._tool_calls or may_precede_call else self._answer
        return ReplyParts(self._thought.strip(), answer, tuple(self._tool_calls))


def _delimiters(field: Mapping[str, Any]) -> Json:
    """The field as plain text. A pattern's named groups need a transform, even if it uses none of them."""
    return {key: field[key] for key in _DELIMITERS if key in field} | {"transform": "{content}"}
