"""What a text call returns, at its end and on the way."""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from threading import Event
from typing import NamedTuple, cast

from omni_pipelines.text.decoding import TokenLogprobs
from omni_pipelines.text.engine import TextEngine
from omni_pipelines.text.replies import ReplyParts
from omni_pipelines.text.request import TextRequest
from omni_pipelines.text.tools import Json


@dataclass(frozen=True)
class TextOutput:
    """The result of a `TextPipeline` call. Each list has an entry for each prompt."""

    texts: list[str]
    """All that the model generated, with the tags of any thought and tool calls."""
    token_ids: list[list[int]]
    """The new tokens, including the one that ended the reply."""
    finish_reasons: list[str]
    """`"stop"`, `"length"` or `"tool_calls"`."""
    seeds: list[int]
    """The seeds, which repeat a sampled reply."""
    passes: list[int]
    """The number of forward passes. A chunked prefill counts once."""
    reused_tokens: list[int]
    """The prompt's tokens that came from the K/V cache."""
    seconds: float
    """The duration of the whole call."""
    logprobs: list[list[TokenLogprobs] | None] | None
    """A `TokenLogprobs` for each new token, if `logprobs` was set."""
    prompt_tokens: list[int]
    """The prompt's length in tokens."""
    thoughts: list[str]
    """What a reasoning model wrote before its answer, without the tags."""
    answers: list[str]
    """The text without its thought and its tool calls. It is empty if the thought was cut off."""
    messages: list[Json]
    """The reply as a message to append to the chat. It has `content`, and any `reasoning_content` and `tool_calls`. A
    call has an `id`, and a `function` with the `name` and a dict of `arguments`."""


class TextUpdate(NamedTuple):
    """What has been generated for one prompt since its last update. `on_update` receives these."""

    prompt_index: int
    """The prompt's place in the call."""
    text: str
    """The new text, with any tags."""
    logprobs: list[TokenLogprobs] | None
    """A `TokenLogprobs` for each new token, if `logprobs` was set."""
    thought: str = ""
    """The new part of the thought."""
    answer: str = ""
    """The new part of the answer."""
    tool_calls: tuple[Json, ...] = ()
    """The calls that have just been completed. A call never comes in parts."""


def output_of(requests: Sequence[TextRequest], seconds: float) -> TextOutput:
    logprobs = [request.decoding.logprobs for request in requests]
    replies = [request.certain_parts()[1] for request in requests]
    return TextOutput(
        texts=[request.text for request in requests],
        token_ids=[request.token_ids for request in requests],
        finish_reasons=list(map(_finish_reason, requests, replies)),
        seeds=[request.settings.seed or 0 for request in requests],
        passes=[request.passes for request in requests],
        reused_tokens=[request.reused_tokens for request in requests],
        seconds=seconds,
        logprobs=logprobs if any(logprobs) else None,
        prompt_tokens=[len(request.layout.ids) for request in requests],
        thoughts=[reply.thought for reply in replies],
        answers=[reply.answer for reply in replies],
        messages=[reply.message for reply in replies],
    )


def _finish_reason(request: TextRequest, reply: ReplyParts) -> str:
    return "tool_calls" if request.finish_reason == "stop" and reply.tool_calls else str(request.finish_reason)


def updates_of(
    engine: TextEngine, requests: Sequence[TextRequest], cancel: Event | None = None
) -> Generator[TextUpdate, None, None]:
    """Runs the requests, and yields what each has gained whenever one has new text."""
    cancel = cancel or Event()
    reports = [_Report(index, request) for index, request in enumerate(requests)]
    with engine.running(requests):
        for request in requests:
            is_running = True
            while is_running:
                is_running = engine.wait(request, lambda: cancel.is_set() or any(one.is_due for one in reports))
                if cancel.is_set():
                    raise InterruptedError("The call was cancelled.")
                yield from filter(None, map(_Report.take, reports))


def pieces_of(engine: TextEngine, request: TextRequest) -> Generator[str, None, None]:
    with closing(updates_of(engine, [request])) as updates:
        yield from (update.text for update in updates if update.text)


def drafts_of(engine: TextEngine, request: TextRequest, blank: str) -> Generator[str, None, None]:
    drafts = request.drafts = deque()
    with engine.running([request]):
        while engine.wait(request, lambda: bool(drafts)) or len(drafts) > 1:
            parts = []
            for is_open, group in groupby(drafts.popleft(), lambda token: token is None):
                tokens = cast(list[int], list(group))
                parts.append(blank * len(tokens) if is_open else request.tokenizer.decode(tokens))
            yield "".join(parts)
        yield request.text


@dataclass
class _Report:
    """What a call has reported of one request."""

    index: int
    request: TextRequest
    sent: tuple[str, str, str] = ("", "", "")  # the text, the thought and the answer
    sent_logprobs: int = 0
    sent_calls: int = 0

    @property
    def is_due(self) -> bool:
        return len(self.request.certain_text) > len(self.sent[0])

    def take(self) -> TextUpdate | None:
        whole_text, reply = self.request.certain_parts()
        so_far = (whole_text, reply.thought, reply.answer)
        text, thought, answer = (now[len(sent) :] for now, sent in zip(so_far, self.sent, strict=True))
        logprobs = self.request.decoding.logprobs
        new_logprobs = None if logprobs is None else logprobs[self.sent_logprobs :]
        calls = reply.tool_calls[self.sent_calls :]
        if not (text or thought or answer or calls or new_logprobs):
            return None
        self.sent = so_far
        self.sent_logprobs += len(new_logprobs or ())
        self.sent_calls += len(calls)
        return TextUpdate(self.index, text, new_logprobs, thought, answer, calls)
