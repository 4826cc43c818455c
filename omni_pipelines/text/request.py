"""A request on its way through the engine: its strategy, its pages, and the text so far."""

from collections import deque
from typing import Literal

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from omni_pipelines.kv.manager import BlockTable
from omni_pipelines.text.decoding import Choices, Decoding
from omni_pipelines.text.layout import PromptLayout
from omni_pipelines.text.replies import ReplyParts, ReplyReader


class EngineRequest:
    def __init__(self, layout: PromptLayout, decoding: Decoding) -> None:
        self.layout = layout
        self.decoding = decoding
        self.settings = decoding.settings
        self.block_table = self.new_block_table()
        self.finish_reason: Literal["stop", "length", "cancelled"] | None = None
        self.error: BaseException | None = None
        self.runs_alone = False  # after a forward pass that it shared has failed
        self.passes = 0
        self.reused_tokens = 0

    def new_block_table(self) -> BlockTable:
        # The same tokens have different K/V under another attention block size, so that is part of the salt.
        salt = (self.settings.cache_salt, self.decoding.block)
        return BlockTable(salt, self.settings.priority)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def advance(self, choices: Choices) -> None:
        self.decoding.advance(choices)
        if self.decoding.is_complete:
            self.finish_reason = "stop"


class TextRequest(EngineRequest):
    def __init__(
        self,
        layout: PromptLayout,
        decoding: Decoding,
        stop_ids: frozenset[int],
        tokenizer: Tokenizer,
        reader: ReplyReader,
    ) -> None:
        super().__init__(layout, decoding)
        self.reader = reader
        self.stop_ids = stop_ids
        self.tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self.token_ids: list[int] = []
        self.text = ""
        self.drafts: deque[list[int | None]] | None = None  # one for each forward pass, if the caller asked for drafts

    @property
    def certain_text(self) -> str:
        """The text that is safe to stream: without a suffix that may turn out to begin a stop string."""
        finished = self.finished  # Read this first, since another thread may be appending the last token.
        text = self.text
        if finished:
            return text
        beginnings = (stop[:size] for stop in self.settings.stop for size in range(1, len(stop)))
        return text.removesuffix(max(filter(text.endswith, beginnings), key=len, default=""))

    def certain_parts(self) -> tuple[str, ReplyParts]:
        """The text that is safe to stream, and its thought, its answer and its tool calls apart."""
        finished = self.finished
        text = self.certain_text
        return text, self.reader.read(text, self.token_ids, is_whole=finished)

    def advance(self, choices: Choices) -> None:
        self.decoding.advance(choices)
        if self.drafts is not None:
            self.drafts.append(self.decoding.draft)
        for token in self.decoding.written[len(self.token_ids) :]:
            if not self.finished:
                self._append(token)

    def _append(self, token: int) -> None:
        self.token_ids.append(token)
        is_stop_token = token in self.stop_ids
        is_complete = self.decoding.is_complete
        is_last = is_complete or len(self.token_ids) == self.settings.max_new_tokens
        # At the end everything is decoded again, since the stream holds back an incomplete character.
        if is_stop_token:
            text = self.tokenizer.decode(self.token_ids[:-1])
        elif is_last:
            text = self.tokenizer.decode(self.token_ids)
        else:
            new_text = self._stream.step(self.tokenizer, token) or ""
            text = self.text + new_text

        stop_at = self._find_stop_string(text)
        self.text = text if stop_at is None else text[:stop_at]
        if is_stop_token or is_complete or stop_at is not None or self._has_last_call():
            self.finish_reason = "stop"
        elif is_last:
            self.finish_reason = "length"

    def _has_last_call(self) -> bool:
        calls = self.reader.calls
        return calls is not None and calls.ends_reply and bool(self.certain_parts()[1].tool_calls)

    def _find_stop_string(self, text: str) -> int | None:
        """Where the first stop string starts in `text`. Only the end of `self.text` needs to be searched again."""
        starts = [text.find(stop, max(0, len(self.text) - len(stop))) for stop in self.settings.stop]
        return min((at for at in starts if at >= 0), default=None)
