"""What a text call returns, at its end and on the way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from omni_pipelines.text.decoding import Autoregressive, TokenLogprobs
from omni_pipelines.text.request import TextRequest


@dataclass(frozen=True)
class TextOutput:
    """An entry for each prompt. `token_ids` has the new tokens only, the one that ended them included."""

    texts: list[str]
    token_ids: list[list[int]]
    finish_reasons: list[str]  # "stop" or "length"
    seeds: list[int]
    passes: list[int]  # forward passes, in which a chunked prefill counts once
    reused_tokens: list[int]  # of the prompt, whose K/V was in the cache
    seconds: float
    logprobs: list[list[TokenLogprobs] | None] | None  # for each new token, if they were asked for
    prompt_tokens: list[int]
    thoughts: list[str]  # what a reasoning model wrote before its answer, without tags
    answers: list[str]  # the texts without their thoughts


class TextUpdate(NamedTuple):
    """What one prompt has gained since its last update."""

    prompt_index: int
    text: str
    logprobs: list[TokenLogprobs] | None
    thought: str = ""
    answer: str = ""


class Updates:
    """Keeps count of what a call has reported of its requests."""

    def __init__(self, requests: Sequence[TextRequest]) -> None:
        self.requests = requests
        self._sent = [("", "", "")] * len(requests)  # the text, the thought and the answer
        self._tokens = [0] * len(requests)

    def are_due(self) -> bool:
        return any(
            len(request.certain_text) > len(sent[0]) for request, sent in zip(self.requests, self._sent, strict=True)
        )

    def take(self) -> list[TextUpdate]:
        updates = []
        for index, request in enumerate(self.requests):
            whole_text, reply = request.certain_parts()
            so_far = (whole_text, reply.thought, reply.answer)
            text, thought, answer = (now[len(sent) :] for now, sent in zip(so_far, self._sent[index], strict=True))
            logprobs = _logprobs_of(request)
            new_logprobs = None if logprobs is None else logprobs[self._tokens[index] :]
            if text or thought or answer or new_logprobs:
                updates.append(TextUpdate(index, text, new_logprobs, thought, answer))
                self._sent[index] = so_far
                self._tokens[index] += len(new_logprobs or ())
        return updates


def output_of(requests: Sequence[TextRequest], seconds: float) -> TextOutput:
    logprobs = [_logprobs_of(request) for request in requests]
    replies = [request.certain_parts()[1] for request in requests]
    return TextOutput(
        texts=[request.text for request in requests],
        token_ids=[request.token_ids for request in requests],
        finish_reasons=[str(request.finish_reason) for request in requests],
        seeds=[request.settings.seed or 0 for request in requests],
        passes=[request.passes for request in requests],
        reused_tokens=[request.reused_tokens for request in requests],
        seconds=seconds,
        logprobs=logprobs if any(logprobs) else None,
        prompt_tokens=[len(request.layout.ids) for request in requests],
        thoughts=[reply.thought for reply in replies],
        answers=[reply.answer for reply in replies],
    )


def _logprobs_of(request: TextRequest) -> list[TokenLogprobs] | None:
    return None if request.settings.logprobs is None else cast(Autoregressive, request.decoding).logprobs
