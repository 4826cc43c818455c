"""/v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from omni_pipelines import TextOutput, TextPipeline, TextUpdate
from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.routes.openapi import model_body
from omni_pipelines.apps.server.routes.streams import HeldStream
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.work_queue import cancel_and_wait, in_thread, while_connected
from omni_pipelines.dialects.http_fields import Fields
from omni_pipelines.dialects.openai import Body, ChatBody, CompletionBody, EmbeddingBody, require_short
from omni_pipelines.dialects.openai_chat import ChatReader
from omni_pipelines.dialects.openai_replies import ChatReply, CompletionReply, Json, Reply
from omni_pipelines.spec.errors import Message

B = TypeVar("B", bound=Body)
_CLIENT_NAMES = {"json_schema": "response_format", "image": "image_url", "video": "video_url"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_USUAL_COMPLETION_TOKENS = 16  # as at OpenAI


class _Choices(NamedTuple):
    prompts: list[Any]  # one for each
    reply: Reply
    usual_tokens: int  # the most to write if the request does not say


def text_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Text"])
    chat_example = {"messages": [{"role": "user", "content": "Name a planet."}], "max_tokens": 32}

    @router.post("/v1/chat/completions", openapi_extra=model_body(ChatBody, chat_example))
    async def chat(request: Request) -> Response:
        return await _answer(service, ChatBody, request)

    @router.post("/v1/completions", openapi_extra=model_body(CompletionBody, {"prompt": "Once upon a time"}))
    async def complete(request: Request) -> Response:
        return await _answer(service, CompletionBody, request)

    @router.post("/v1/embeddings", openapi_extra=model_body(EmbeddingBody, {"input": "A red cube"}))
    async def embed(request: Request) -> Response:
        with service.queue.place():
            body, fields = await _read(service, EmbeddingBody, request)
            reply = await while_connected(request, service.queue.run_text(partial(_embeddings, service, body)))
            reply.headers.update(fields.headers)
            return reply

    return router


async def _read(service: Service, kind: type[B], request: Request) -> tuple[B, Fields]:
    body, fields = await in_thread(partial(kind.read, await read_body(request), caller_of(request)))
    service.require_model(body.model)
    return body, fields


def _texts(service: Service, texts: list[Any], copies: int = 1, *, to_embed: bool = False) -> list[Any]:
    service.limits.require_texts(len(texts) * copies, to_embed=to_embed)
    for text in texts:
        require_short(text, service.llm.max_positions)
    return [text for text in texts for _ in range(copies)]


def _embeddings(service: Service, body: EmbeddingBody, cancel: Event) -> Response:
    llm = service.llm
    texts = _texts(service, body.texts(), to_embed=True)
    ids = [llm.encode(text, cache_salt=body.cache_salt) if isinstance(text, str) else text for text in texts]
    data = []
    rows = llm.embed(ids, dimensions=body.dimensions, cache_salt=body.cache_salt, cancel=cancel)
    for index, row in enumerate(rows):
        is_base64 = body.encoding_format == "base64"
        embedding = base64.b64encode(row.numpy().astype("<f4").tobytes()).decode() if is_base64 else row.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    tokens = sum(map(len, ids))
    service.metrics.tokens.labels("read").inc(tokens)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse({"object": "list", "model": service.model_names[-1], "data": data, "usage": usage})


async def _answer(service: Service, kind: type[ChatBody | CompletionBody], request: Request) -> Response:
    async with AsyncExitStack() as held:
        held.enter_context(service.queue.place())
        files = held.enter_context(closing(RequestFiles(service)))
        body, fields = await _read(service, kind, request)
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
        choices = self._chat(body, settings) if isinstance(body, ChatBody) else self._completion(body)
        prompts, reply, usual_tokens = choices
        settings["max_new_tokens"] = body.max_tokens or min(usual_tokens, limits.max_new_tokens)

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

    def _chat(self, body: ChatBody, settings: Json) -> _Choices:
        llm = self.service.llm
        reader = ChatReader(self.fields, self.files.path_of, body.mm_processor_kwargs, body.media_io_kwargs)
        chat = reader.read(body.messages)
        require_short(chat, llm.max_positions)
        room = body.max_tokens
        if room is None:
            options = {name: settings[name] for name in ("chat_template_kwargs", "json_schema", "cache_salt")}
            room = max(1, llm.max_sequence_tokens - len(llm.encode(chat, **options)))
        return _Choices([chat] * body.n, ChatReply(llm, self.service.model_names[-1], body.n), room)

    def _completion(self, body: CompletionBody) -> _Choices:
        llm = self.service.llm
        prompts = _texts(self.service, body.texts(), body.n)
        echoes = [_as_text(prompt, llm) for prompt in prompts] if body.echo else []
        reply = CompletionReply(llm, self.service.model_names[-1], body.n, echoes)
        return _Choices(prompts, reply, _USUAL_COMPLETION_TOKENS)


def _as_text(prompt: str | list[int], llm: TextPipeline) -> str:
    """Ids that the model lacks are left out here, and the call refuses them."""
    if isinstance(prompt, str):
        return prompt
    return llm.tokenizer.decode([token for token in prompt if 0 <= token < llm.model.spec.vocab_size])
