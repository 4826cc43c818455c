"""/v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
import base64
import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from omni_pipelines.apps.server.bodies import read_body
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.chats import ChatReader
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.fields import Fields
from omni_pipelines.apps.server.openapi import model_body
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.text_replies import ChatReply, CompletionReply, Json, Reply
from omni_pipelines.apps.server.text_requests import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    require_short,
)
from omni_pipelines.apps.server.work_queue import in_thread, while_connected
from omni_pipelines.text.outputs import TextOutput, TextUpdate
from omni_pipelines.text.prompts import as_batch

B = TypeVar("B", bound=Body)
_CLIENT_NAMES = {"json_schema": "response_format", "image": "image_url", "video": "video_url"}
_USUAL_COMPLETION_TOKENS = 16  # as at OpenAI


class _Plan(NamedTuple):
    prompts: list[Any]  # one for each choice
    reply: Reply
    usual_tokens: int  # the most to write if the request does not say


def text_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Text"])
    chat_example = {"messages": [{"role": "user", "content": "Name a planet."}], "max_tokens": 32}

    @router.post("/v1/chat/completions", openapi_extra=model_body(ChatBody, chat_example))
    async def chat() -> Response:
        return _Answer(service, ChatBody)

    @router.post("/v1/completions", openapi_extra=model_body(CompletionBody, {"prompt": "Once upon a time"}))
    async def complete() -> Response:
        return _Answer(service, CompletionBody)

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


def _texts(service: Service, given: Any, copies: int = 1) -> list[Any]:
    texts = as_batch(given)
    service.limits.require("max_texts", len(texts) * copies, "The number of texts")
    for text in texts:
        require_short(text, service.llm.max_positions)
    return [text for text in texts for _ in range(copies)]


def _embeddings(service: Service, body: EmbeddingBody, cancel: Event) -> Response:
    llm = service.llm
    texts = _texts(service, body.input)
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


class _Answer(Response):
    """A reply that does its work while it is sent, so that a stream holds its place in the queue to its end.

    Nothing is sent before the first token, so a request that is refused gets an HTTP error even as a stream.
    """

    def __init__(self, service: Service, kind: type[ChatBody | CompletionBody]) -> None:
        super().__init__()
        self.service, self.kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self.service.queue.place(), closing(RequestFiles(self.service)) as files:
            call = _Call(self.service, *await _read(self.service, self.kind, request), files)
            if call.body.stream:
                await while_connected(request, call.stream(send))
            else:
                reply = await while_connected(request, call.run(None))
                await JSONResponse(reply, headers=call.fields.headers)(scope, receive, send)


@dataclass(frozen=True)
class _Call:
    """One request for a chat or a completion."""

    service: Service
    body: ChatBody | CompletionBody
    fields: Fields
    files: RequestFiles

    async def run(self, on_chunk: Callable[[Json], Any] | None) -> Json | None:
        names = _CLIENT_NAMES | self.fields.client_names
        names["max_new_tokens"] = names.get("max_tokens", "max_tokens")
        with in_clients_words(names, self.files.shown):
            return await self.service.queue.run_text(partial(self._write, on_chunk))

    async def stream(self, send: Send) -> None:
        chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        writing = asyncio.create_task(self.run(lambda x: loop.call_soon_threadsafe(chunks.put_nowait, x)))
        writing.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            chunk = await chunks.get()
            if chunk is None:
                writing.result()
            headers = Headers({"content-type": "text/event-stream", "cache-control": "no-cache"} | self.fields.headers)
            await send({"type": "http.response.start", "status": 200, "headers": headers.raw})
            while chunk is not None:
                await send({"type": "http.response.body", "body": _event(json.dumps(chunk)), "more_body": True})
                chunk = await chunks.get()
            error = writing.exception()
            last = "[DONE]" if error is None else json.dumps(ApiError.of(error).body)
            await send({"type": "http.response.body", "body": _event(last)})
        finally:
            writing.cancel()
            await asyncio.gather(writing, return_exceptions=True)

    def _write(self, on_chunk: Callable[[Json], Any] | None, cancel: Event) -> Json | None:
        """The whole reply, or None after a stream's last chunk. It blocks."""
        body = self.body
        self.service.limits.require("max_samples", body.n, "`n`")
        self.service.limits.require("max_new_tokens", body.max_tokens or 0, "`max_tokens`")
        settings, includes_usage = body.settings(self.fields), body.includes_usage(self.fields)
        plan = self._chat(body, settings) if isinstance(body, ChatBody) else self._completion(body)
        prompts, reply, usual_tokens = plan
        settings["max_new_tokens"] = body.max_tokens or min(usual_tokens, self.service.limits.max_new_tokens)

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

    def _chat(self, body: ChatBody, settings: Json) -> _Plan:
        llm = self.service.llm
        chat = ChatReader(self.fields, self.files, body.mm_processor_kwargs, body.media_io_kwargs).read(body.messages)
        require_short(chat, llm.max_positions)
        room = body.max_tokens
        if room is None:
            options = {name: settings[name] for name in ("chat_template_kwargs", "json_schema", "cache_salt")}
            room = max(1, llm.max_sequence_tokens - len(llm.encode(chat, **options)))
        return _Plan([chat] * body.n, ChatReply(llm, self.service.model_names[-1], body.n), room)

    def _completion(self, body: CompletionBody) -> _Plan:
        llm = self.service.llm
        prompts = _texts(self.service, body.prompt, body.n)
        echoes = [_as_text(prompt, llm) for prompt in prompts] if body.echo else []
        reply = CompletionReply(llm, self.service.model_names[-1], body.n, echoes)
        return _Plan(prompts, reply, _USUAL_COMPLETION_TOKENS)


def _as_text(prompt: Any, llm: Any) -> str:
    """Ids that the model lacks are left out here, and the call refuses them."""
    if isinstance(prompt, str):
        return prompt
    return llm.tokenizer.decode([token for token in prompt if 0 <= token < llm.model.spec.vocab_size])


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
