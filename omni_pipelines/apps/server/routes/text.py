"""/v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import TextOutput, TextPipeline, TextUpdate
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.routes.openapi import model_body
from omni_pipelines.apps.server.routes.streams import HeldStream
from omni_pipelines.apps.server.service import Service, service_of
from omni_pipelines.apps.server.work_queue import cancel_and_wait, in_thread, while_connected
from omni_pipelines.dialects.http_fields import Fields
from omni_pipelines.dialects.openai import Body, ChatBody, CompletionBody, EmbeddingBody, require_short
from omni_pipelines.dialects.openai_chat import ChatReader
from omni_pipelines.dialects.openai_replies import ChatReply, CompletionReply, Json, Reply
from omni_pipelines.spec.errors import Message

B = TypeVar("B", bound=Body)
router = APIRouter(prefix="/v1", tags=["Text"])
_CHAT_EXAMPLE = {"messages": [{"role": "user", "content": "Name a planet."}], "max_tokens": 32}
_CLIENT_NAMES = {"json_schema": "response_format", "image": "image_url", "video": "video_url"}
_PROMPT_SETTINGS = ("chat_template_kwargs", "json_schema", "tools", "tool_choice", "cache_salt")
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_USUAL_COMPLETION_TOKENS = 16  # as at OpenAI


@router.post("/chat/completions", openapi_extra=model_body(ChatBody, _CHAT_EXAMPLE))
async def chat(request: Request) -> Response:
    """Answers a chat, whose messages may hold images, videos, tool calls and their results.

    The thought comes in `reasoning_content`, apart from `content`. A reply with tool calls has the `finish_reason`
    `tool_calls`, unless it ran out of tokens, and a stream sends each call whole in one chunk. A prompt that does not
    fit gets 400 with the code `context_length_exceeded`.
    """
    return await _answer(request, ChatBody)


@router.post("/completions", openapi_extra=model_body(CompletionBody, {"prompt": "Once upon a time"}))
async def complete(request: Request) -> Response:
    """Continues one or several texts, without a chat template."""
    return await _answer(request, CompletionBody)


@router.post("/embeddings", openapi_extra=model_body(EmbeddingBody, {"input": "A red cube"}))
async def embed(request: Request) -> Response:
    """Gives the embedding of each text."""
    service = service_of(request)
    with service.queue.place():
        body, fields = await in_thread(_read, request, await request.body(), EmbeddingBody)
        return await while_connected(request, service.queue.run_text(partial(_embeddings, service, body, fields)))


def _read(request: Request, content: bytes, kind: type[B]) -> tuple[B, Fields]:
    body, fields = kind.read(read_body(request, content), caller_of(request))
    service_of(request).require_model(body.model)
    return body, fields


def _texts(service: Service, texts: list[Any], copies: int = 1, *, to_embed: bool = False) -> list[Any]:
    service.limits.require_texts(len(texts) * copies, to_embed=to_embed)
    for text in texts:
        require_short(text, service.llm.max_positions)
    return [text for text in texts for _ in range(copies)]


def _embeddings(service: Service, body: EmbeddingBody, fields: Fields, cancel: Event) -> Response:
    llm = service.llm
    texts = _texts(service, body.texts(), to_embed=True)
    ids = [llm.encode(text, cache_salt=body.cache_salt) if isinstance(text, str) else text for text in texts]
    rows = llm.embed(ids, dimensions=body.dimensions, cache_salt=body.cache_salt, cancel=cancel)
    data = [{"object": "embedding", "index": index, "embedding": body.encoded(row)} for index, row in enumerate(rows)]
    tokens = sum(map(len, ids))
    service.metrics.tokens.labels("read").inc(tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    reply = {"object": "list", "model": service.model_names[-1], "data": data, "usage": usage}
    return JSONResponse(reply, headers=fields.headers)


async def _answer(request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
    service = service_of(request)
    async with AsyncExitStack() as held:
        held.enter_context(service.queue.place())
        files = held.enter_context(closing(RequestFiles(service)))
        body, fields = await in_thread(_read, request, await request.body(), kind)
        call = _TextCall(service, body, fields, files)
        if not body.stream:
            reply = await while_connected(request, call.run(None))
            return JSONResponse(reply, headers=fields.headers)

        chunks: asyncio.Queue[Json | None] = asyncio.Queue()  # None ends them.
        loop = asyncio.get_running_loop()
        writing = asyncio.create_task(call.run(lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk)))
        writing.add_done_callback(lambda _: chunks.put_nowait(None))
        held.push_async_callback(cancel_and_wait, writing)
        # Nothing is sent before the first token, so a refused request gets an HTTP error even as a stream.
        first = await while_connected(request, chunks.get())
        if first is None:
            writing.result()
        return HeldStream(_events(first, chunks, writing), held.pop_all(), _STREAM_HEADERS | fields.headers)


async def _events(
    chunk: Json | None, later_chunks: asyncio.Queue[Json | None], writing: asyncio.Task[Any]
) -> AsyncIterator[str]:
    while chunk is not None:
        yield f"data: {json.dumps(chunk)}\n\n"
        chunk = await later_chunks.get()
    error = writing.exception()
    last = "[DONE]" if error is None else json.dumps(ApiError.of(error).body)
    yield f"data: {last}\n\n"


@dataclass(frozen=True)
class _TextCall:
    """One request for a chat or a completion."""

    service: Service
    body: ChatBody | CompletionBody
    fields: Fields
    files: RequestFiles

    async def run(self, on_chunk: Callable[[Json], Any] | None) -> Json | None:
        names = _CLIENT_NAMES | self.fields.client_names
        names["max_new_tokens"] = names.get("max_tokens", "max_tokens")
        with in_clients_words(names):
            return await self.service.queue.run_text(partial(self._write, on_chunk))

    def _write(self, on_chunk: Callable[[Json], Any] | None, cancel: Event) -> Json | None:
        """The whole reply, or None after a stream's last chunk. It blocks."""
        body, limits = self.body, self.service.limits
        limits.require("max_samples", body.n, Message("`n`"))
        limits.require("max_new_tokens", body.max_tokens or 0, Message("`max_tokens`"))
        settings = body.settings(self.fields)
        includes_usage = body.includes_usage(self.fields)
        prompts, reply = self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        most_tokens = body.max_tokens or self._usual_tokens(prompts[0], settings)
        settings["max_new_tokens"] = min(most_tokens, limits.max_new_tokens)

        def on_update(update: TextUpdate, finish_reason: str | None = None) -> None:
            assert on_chunk is not None
            for chunk in reply.chunks(update, finish_reason):
                on_chunk(chunk)

        output: TextOutput = self.service.llm(prompts, cancel=cancel, on_update=on_chunk and on_update, **settings)
        usage = reply.usage(output)
        self.service.metrics.tokens.labels("read").inc(usage["prompt_tokens"])
        self.service.metrics.tokens.labels("written").inc(usage["completion_tokens"])
        if on_chunk is None:
            return reply.whole(output)
        for index, reason in enumerate(output.finish_reasons):
            on_update(TextUpdate(index, "", None), reason)
        if includes_usage:
            on_chunk(reply.usage_chunk(output))
        return None

    def _chat(self, body: ChatBody) -> tuple[list[Any], Reply]:
        """A prompt for each choice, and the reply that words them."""
        llm = self.service.llm
        reader = ChatReader(self.fields, self.files.path_of, body.mm_processor_kwargs, body.media_io_kwargs)
        chat = reader.read(body.messages)
        require_short(chat, llm.max_positions)
        return [chat] * body.n, ChatReply(llm, self.service.model_names[-1], body.n)

    def _completion(self, body: CompletionBody) -> tuple[list[Any], Reply]:
        llm = self.service.llm
        prompts = _texts(self.service, body.texts(), body.n)
        echoes = [_as_text(prompt, llm) for prompt in prompts] if body.echo else []
        return prompts, CompletionReply(llm, self.service.model_names[-1], body.n, echoes)

    def _usual_tokens(self, prompt: Any, settings: Json) -> int:
        """The most to write if the request does not say. A chat may fill the model's context."""
        if isinstance(self.body, CompletionBody):
            return _USUAL_COMPLETION_TOKENS
        llm = self.service.llm
        options = {name: settings[name] for name in _PROMPT_SETTINGS}
        return max(1, llm.max_sequence_tokens - len(llm.encode(prompt, **options)))


def _as_text(prompt: str | list[int], llm: TextPipeline) -> str:
    """Ids that the model lacks are left out here, and the call refuses them."""
    if isinstance(prompt, str):
        return prompt
    return llm.tokenizer.decode([token for token in prompt if 0 <= token < llm.model.spec.vocab_size])
