"""A request on its way through the engine: its strategy, its pages, and the text so far."""

from collections import deque
from typing import Any, Literal

from tokenizers.decoders import DecodeStream

from omni_pipelines.kv.manager import Lease
from omni_pipelines.text.decoding import Choices, Decoding


class Request:
    def __init__(self, decoding: Decoding, stop_ids: frozenset[int], tokenizer: Any) -> None:
        self.decoding, self.settings, self.stop_ids = decoding, decoding.sampler.settings, stop_ids
        self.tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=True)
        self.lease = self.new_lease()
        self.token_ids: list[int] = []
        self.text = ""
        self.finish_reason: Literal["stop", "length", "cancelled"] | None = None
        self.error: BaseException | None = None
        self.passes, self.reused_tokens = 0, 0
        self.drafts: deque[list[int | None]] | None = None  # one for each pass, if somebody watches

    def new_lease(self) -> Lease:
        # Another attention block gives the same tokens other keys.
        return Lease((self.settings.cache_salt, self.decoding.block), self.settings.priority)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def certain_text(self) -> str:
        """Without an end that may yet turn out to be the start of a stop string."""
        finished, text = self.finished, self.text
        starts = (stop[:size] for stop in (() if finished else self.settings.stop) for size in range(1, len(stop)))
        return text[: len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)]

    def advance(self, choices: Choices) -> None:
        self.decoding.advance(choices)
        if self.drafts is not None:
            self.drafts.append(self.decoding.draft)
        for token in self.decoding.written[len(self.token_ids) :]:
            if not self.finished:
                self._append(token)

    def _append(self, token: int) -> None:
        self.token_ids.append(token)
        is_end, is_last = token in self.stop_ids, len(self.token_ids) == self.settings.max_new_tokens
        if is_end or is_last:  # in full, for a character that the last token leaves unfinished
            text = self.tokenizer.decode(self.token_ids[:-1] if is_end else self.token_ids)
        else:
            text = self.text + (self._stream.step(self.tokenizer, token) or "")
        found = [at for stop in self.settings.stop if (at := text.find(stop, max(0, len(self.text) - len(stop)))) >= 0]
        self.text = text[: min(found)] if found else text
        if found or is_end or is_last:
            self.finish_reason = "stop" if found or is_end else "length"
