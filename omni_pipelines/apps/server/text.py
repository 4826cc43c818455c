"""/v1/chat/completions, /v1/completions and /v1/embeddings."""

import asyncio
import base64
import json
from collections.abc import Callable
from contextlib import closing
from functools import partial
from threading import Event
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.fields import read_json
from omni_pipelines.apps.server.openapi import model_body
from omni_pipelines.apps.server.request_files import RequestFiles
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.text_replies import ChatReply, CompletionReply, Json, Reply
from omni_pipelines.apps.server.text_requests import (
    Body,
    ChatBody,
    CompletionBody,
    EmbeddingBody,
    Writing,
    require_short,
)
from omni_pipelines.apps.server.work_queue import while_connected
from omni_pipelines.text.outputs import TextOutput, TextUpdate
from omni_pipelines.text.prompts import as_batch

B = TypeVar("B", bound=Body)
_CLIENT_NAMES = {
    "max_new_tokens": "max_tokens",
    "json_schema": "response_format",
    "image": "image_url",
    "video": "video_url",
}
_USUAL_COMPLETION_TOKENS = 16  # as at OpenAI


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
            body = await _read(service, EmbeddingBody, request)
            return await while_connected(request, service.queue.run("text", partial(_embeddings, service, body)))

    return router


async def _read(service: Service, kind: type[B], request: Request) -> B:
    fields = await read_json(request)
    body = kind.check({name: value for name, value in fields.items() if value is not None})
    service.require_model(body.model)
    return body


def _texts(service: Service, given: Any) -> list[Any]:
    texts = as_batch(given)
    service.limits.require("max_texts", len(texts), "The number of texts")
    for text in texts:
        require_short(text, service.llm.max_positions)
    return texts


def _embeddings(service: Service, body: EmbeddingBody, cancel: Event) -> Response:
    llm = service.llm
    ids = [llm.encode(text) if isinstance(text, str) else text for text in _texts(service, body.input)]
    data = []
    for index, row in enumerate(llm.embed(ids, dimensions=body.dimensions, cancel=cancel)):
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
        self.files = RequestFiles(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self.service.queue.place(), closing(self.files):
            body = await _read(self.service, self.kind, request)
            if body.stream:
                await while_connected(request, self._stream(body, send))
            else:
                reply = await while_connected(request, self._run(body, None))
                await JSONResponse(reply)(scope, receive, send)

    async def _run(self, body: Writing, on_chunk: Callable[[Json], Any] | None) -> Json | None:
        with in_clients_words(_CLIENT_NAMES, self.files.shown):
            return await self.service.queue.run("text", partial(self._write, body, on_chunk))

    async def _stream(self, body: Writing, send: Send) -> None:
        chunks: asyncio.Queue[Json | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        writing = asyncio.create_task(self._run(body, lambda x: loop.call_soon_threadsafe(chunks.put_nowait, x)))
        writing.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            chunk = await chunks.get()
            if chunk is None:
                writing.result()
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            while chunk is not None:
                await send({"type": "http.response.body", "body": _event(json.dumps(chunk)), "more_body": True})
                chunk = await chunks.get()
            error = writing.exception()
            last = "[DONE]" if error is None else json.dumps(ApiError.of(error).body)
            await send({"type": "http.response.body", "body": _event(last)})
        finally:
            writing.cancel()
            await asyncio.gather(writing, return_exceptions=True)

    def _write(self, body: Any, on_chunk: Callable[[Json], Any] | None, cancel: Event) -> Json | None:
        """The whole reply, or None after a stream's last chunk. It blocks."""
        settings = body.settings()
        prompts, reply, settings["max_new_tokens"] = self._plan(body)

        def on_update(update: TextUpdate) -> None:
            assert on_chunk is not None
            on_chunk(reply.chunk(update))

        output: TextOutput = self.service.llm(prompts, cancel=cancel, on_update=on_chunk and on_update, **settings)
        usage = reply.usage(output)
        self.service.metrics.tokens.labels("read").inc(usage["prompt_tokens"])
        self.service.metrics.tokens.labels("written").inc(usage["completion_tokens"])
        if on_chunk is None:
            return reply.whole(output)
        for index, reason in enumerate(output.finish_reasons):
            on_chunk(reply.chunk(TextUpdate(index, "", None), reason))
        if body.stream_options.get("include_usage"):
            on_chunk(reply.usage_chunk(output))
        return None

    def _plan(self, body: ChatBody | CompletionBody) -> tuple[list[Any], Reply, int]:
        """A prompt for each choice, the reply that they go in, and the most tokens to write."""
        llm, limits, name = self.service.llm, self.service.limits, self.service.model_names[-1]
        limits.require("max_samples", body.n, "`n`")
        most = body.max_tokens or body.max_new_tokens
        reply: Reply
        if isinstance(body, ChatBody):
            chat = body.chat(self.files)
            require_short(chat, llm.max_positions)
            prompts, reply = [chat] * body.n, ChatReply(llm, name, body.n)
            most = body.max_completion_tokens or most
            if most is None:
                prompt_ids = llm.encode(chat, chat_template_kwargs=body.settings()["chat_template_kwargs"])
                room = llm.max_sequence_tokens - len(prompt_ids)
                most = max(1, min(limits.max_new_tokens, room))
        else:
            prompts = [text for text in _texts(self.service, body.prompt) for _ in range(body.n)]
            echoes = [_as_text(prompt, llm) for prompt in prompts] if body.echo else []
            reply, most = CompletionReply(llm, name, body.n, echoes), most or _USUAL_COMPLETION_TOKENS
        limits.require("max_new_tokens", most, "`max_tokens`")
        return prompts, reply, most


def _as_text(prompt: Any, llm: Any) -> str:
    """Ids that the model lacks are left out here, and the call refuses them."""
    if isinstance(prompt, str):
        return prompt
    return llm.tokenizer.decode([token for token in prompt if 0 <= token < llm.model.spec.vocab_size])


def _event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()
