"""Chat and completion replies in OpenAI's shapes, whole and as the chunks of a stream."""

import json
import time
from collections import Counter
from itertools import accumulate, count
from uuid import uuid4

from omni_pipelines.text.decoding import TokenLogprobs
from omni_pipelines.text.outputs import TextOutput, TextUpdate
from omni_pipelines.text.pipeline import TextPipeline
from omni_pipelines.text.tools import Json


class Reply:
    """`copies` is the number of choices for each prompt."""

    whole_kind = chunk_kind = id_prefix = ""

    def __init__(self, llm: TextPipeline, model_name: str, copies: int) -> None:
        self.llm, self.copies = llm, copies
        self.identity = {"id": f"{self.id_prefix}-{uuid4().hex}", "created": int(time.time()), "model": model_name}

    def whole(self, output: TextOutput) -> Json:
        all_logprobs = output.logprobs or [None] * len(output.texts)
        choices = []
        for index, reason in enumerate(output.finish_reasons):
            calls = tuple(output.messages[index].get("tool_calls", ()))
            parts = (output.thoughts[index], output.answers[index], calls)
            update = TextUpdate(index, output.texts[index], all_logprobs[index], *parts)
            choices.append(self._choice(update, streaming=False) | {"finish_reason": reason})
        return self.identity | {"object": self.whole_kind, "choices": choices, "usage": self.usage(output)}

    def chunks(self, update: TextUpdate, finish_reason: str | None) -> list[Json]:
        return [self._chunk(self._choice(update, streaming=True) | {"finish_reason": finish_reason})]

    def usage_chunk(self, output: TextOutput) -> Json:
        return self.identity | {"object": self.chunk_kind, "choices": [], "usage": self.usage(output)}

    def usage(self, output: TextOutput) -> Json:
        read = sum(output.prompt_tokens[:: self.copies])
        written = sum(map(len, output.token_ids))
        cached = {"cached_tokens": sum(output.reused_tokens[:: self.copies])}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": cached,
        }

    def _chunk(self, choice: Json) -> Json:
        return self.identity | {"object": self.chunk_kind, "choices": [choice]}

    def _choice(self, update: TextUpdate, *, streaming: bool) -> Json:
        raise NotImplementedError

    def _token_text(self, token_id: int) -> str:
        return self.llm.token_bytes(token_id).decode(errors="backslashreplace")


class ChatReply(Reply):
    whole_kind, chunk_kind, id_prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, llm: TextPipeline, model_name: str, copies: int) -> None:
        super().__init__(llm, model_name, copies)
        self._has_started = False
        self._call_indexes = [count() for _ in range(copies)]

    def chunks(self, update: TextUpdate, finish_reason: str | None) -> list[Json]:
        """Each choice starts with its role alone. OpenAI's client would count a first chunk's tokens twice."""
        indexes = () if self._has_started else range(self.copies)
        self._has_started = True
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [
            *(self._chunk({"index": index, **opening}) for index in indexes),
            *super().chunks(update, finish_reason),
        ]

    def _choice(self, update: TextUpdate, *, streaming: bool) -> Json:
        message: Json = {"content": update.answer}
        if update.thought:
            message["reasoning_content"] = update.thought
        if update.tool_calls:
            calls = list(map(_with_text_arguments, update.tool_calls))
            if streaming:
                calls = [call | {"index": next(self._call_indexes[update.prompt_index])} for call in calls]
            message |= {"content": update.answer or None, "tool_calls": calls}
        if not streaming:
            message["role"] = "assistant"
        logprobs = None if update.logprobs is None else {"content": [self._entry(token) for token in update.logprobs]}
        return {"index": update.prompt_index, "delta" if streaming else "message": message, "logprobs": logprobs}

    def _entry(self, token: TokenLogprobs) -> Json:
        alternatives = [self._described(*pair) for pair in token.top.items()]
        return self._described(token.token_id, token.logprob) | {"top_logprobs": alternatives}

    def _described(self, token_id: int, logprob: float) -> Json:
        return {"token": self._token_text(token_id), "logprob": logprob, "bytes": list(self.llm.token_bytes(token_id))}


def _with_text_arguments(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


class CompletionReply(Reply):
    """`echoes` has the text that each choice starts with."""

    whole_kind, chunk_kind, id_prefix = "text_completion", "text_completion", "cmpl"

    def __init__(self, llm: TextPipeline, model_name: str, copies: int, echoes: list[str]) -> None:
        super().__init__(llm, model_name, copies)
        self._echoes = dict(enumerate(echoes))
        self._offsets: Counter[int] = Counter()

    def _choice(self, update: TextUpdate, *, streaming: bool) -> Json:
        index = update.prompt_index
        logprobs = None if update.logprobs is None else self._logprobs(index, update.logprobs)
        return {"index": index, "text": self._echoes.pop(index, "") + update.text, "logprobs": logprobs}

    def _logprobs(self, index: int, tokens: list[TokenLogprobs]) -> Json:
        texts = [self._token_text(token.token_id) for token in tokens]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=self._offsets[index])
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {self._token_text(other): value for other, value in token.top.items()} for token in tokens
            ],
            "text_offset": offsets,
        }
