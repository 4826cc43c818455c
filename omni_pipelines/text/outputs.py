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
    passes: list[int]  # of the model; a chunked prefill counts once
    reused_tokens: list[int]  # of the prompt, whose K/V was in the cache
    seconds: float
    logprobs: list[list[TokenLogprobs] | None] | None = None  # for each new token, if they were asked for
    prompt_tokens: list[int] | None = None


class TextUpdate(NamedTuple):
    """What one prompt has gained since its last update."""

    prompt_index: int
    text: str
    logprobs: list[TokenLogprobs] | None


class Updates:
    """Keeps count of what a call has reported of its requests."""

    def __init__(self, requests: Sequence[TextRequest]) -> None:
        self.requests = requests
        self._characters = [0] * len(requests)
        self._tokens = [0] * len(requests)

    def are_due(self) -> bool:
        return any(
            len(request.certain_text) > sent for request, sent in zip(self.requests, self._characters, strict=True)
        )

    def take(self) -> list[TextUpdate]:
        updates = []
        for index, request in enumerate(self.requests):
            text, logprobs = request.certain_text[self._characters[index] :], _logprobs_of(request)
            new_logprobs = None if logprobs is None else logprobs[self._tokens[index] :]
            if text or new_logprobs:
                updates.append(TextUpdate(index, text, new_logprobs))
                self._characters[index] += len(text)
                self._tokens[index] += len(new_logprobs or ())
        return updates


def output_of(requests: Sequence[TextRequest], seconds: float) -> TextOutput:
    logprobs = [_logprobs_of(request) for request in requests]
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
    )


def _logprobs_of(request: TextRequest) -> list[TokenLogprobs] | None:
    return None if request.settings.logprobs is None else cast(Autoregressive, request.decoding).logprobs
