"""SGLang's realtime video websocket: a world that runs on, chunk by chunk, while its client steers it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count, islice
from typing import Any
from uuid import uuid4

import msgpack
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from starlette.requests import ClientDisconnect

from omni_pipelines import World
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.files import RequestFiles
from omni_pipelines.apps.server.messages import unpack_map
from omni_pipelines.apps.server.routes.media import take_server_fields
from omni_pipelines.apps.server.service import service_of
from omni_pipelines.apps.server.work_queue import in_thread, until
from omni_pipelines.dialects.realtime import ActionQueue, Event, Init, init_fields, read_event, read_init, read_rows
from omni_pipelines.dialects.realtime_replies import Chunk, Reply, error_reply, frame_replies, stats_reply
from omni_pipelines.spec.limits import require_shallow
from omni_pipelines.spec.world_model import WorldModel

router = APIRouter(tags=["Worlds"])


@router.websocket("/v1/realtime_video/generate")
async def generate(socket: WebSocket) -> None:
    """A world that its client steers live. Every message is msgpack, as in SGLang 1.0.1.

    The first message has the `type` `init`, and starts the world:

    - `prompt`, `seed`, `size`, `fps`, `num_inference_steps` and `lora` are as for a video.
    - Without a `seed` it is random, where SGLang takes 42.
    - `first_frame` is an image's bytes or `data:` URL. If it is left out, the frame is generated.
    - `condition_inputs` has `domain_name` or `domain_id`, and `action_rows` as a first script.
    - `normalized` is false for raw rows. As in SGLang, rows are otherwise taken to be normalized.
    - `max_chunks` closes the socket after so many chunks.
    - `realtime_output_format` is `raw`, the default, or `jpeg` or `webp`.
    - `output_compression` and `realtime_preview_max_width` apply to those two.
    - `realtime_output_pacing` sends frames no faster than `fps`.

    The world then generates chunk after chunk, whether or not events come. An `action` event's `payload` is one row,
    which is held until the next event, or a script of up to 4,096 rows, after which the world stands still. SGLang's
    `{"mode": "state", "transitions": [...]}` works too. A row that is replaced before any step has seen it still counts
    for one frame, so a short key press is not lost.

    Each chunk comes as one or more `frame_batch` messages with a `payload`, followed by `chunk_stats`. From 64 KiB on,
    a batch is a `frame_batch_header`, and its payload is the next message. The first chunk starts with the first frame,
    and `event_id` names the latest event that steered a chunk.

    A faulty message gets `{"type": "error", "content": ...}` and changes nothing. At `max_worlds`, or after
    `world_idle_seconds` without a script or a valid message, the server sends an error and closes with 1008. To hold a
    row for longer, send it again.
    """
    await socket.accept()
    with suppress(ClientDisconnect, WebSocketDisconnect), ExitStack() as held:
        await _Session(socket, held).run()


class _Session:
    """One task listens while another makes chunks. However they end, `held` then closes the world."""

    world: World  # These three exist once the client's first message has been accepted.
    init: Init
    actions: ActionQueue

    def __init__(self, socket: WebSocket, held: ExitStack) -> None:
        self._socket, self._held = socket, held
        self._service = service_of(socket)
        self._id = uuid4().hex
        self._active_at = time.monotonic()
        self._sending = asyncio.Lock()  # Nothing may come between a header and its payload.

    async def run(self) -> None:
        try:
            self._model = self._model_with_actions()
            await self._wait_for_init()
            await until(self._listen(), self._stream())
        except (ClientDisconnect, WebSocketDisconnect):
            raise
        except Exception as error:
            refusal = ApiError.of(error)
            await self._send([error_reply(refusal.message)])
            is_our_fault = refusal.status >= 500
            await self._socket.close(status.WS_1011_INTERNAL_ERROR if is_our_fault else status.WS_1008_POLICY_VIOLATION)
        else:
            await self._socket.close(reason="generation complete")

    # Starting

    def _model_with_actions(self) -> WorldModel:
        model: WorldModel = self._service.pipeline("world").checkpoint.world
        if not model.takes_actions:
            raise ValueError("This world model follows a control video, so it takes no actions. Use /v1/videos.")
        return model

    async def _wait_for_init(self) -> None:
        """As in SGLang, a faulty first message gets an error, and the client may send another."""
        while True:
            try:
                async with asyncio.timeout(self._idle_seconds_left()):
                    message = await self._receive()
            except TimeoutError:
                raise self._idle_error() from None
            with ExitStack() as attempt:
                attempt.enter_context(self._service.worlds.place())
                try:
                    await in_thread(self._start, message, attempt)
                except ValueError as error:
                    fault = ApiError.of(error).message
                else:
                    self._held.push(attempt.pop_all())
                    self._active_at = time.monotonic()
                    return
            await self._send([error_reply(fault)])

    def _start(self, message: bytes, attempt: ExitStack) -> None:
        service = self._service
        fields = init_fields(self._unpacked(message))
        with closing(RequestFiles(service)) as files, in_clients_words(fields.client_names):
            salt = take_server_fields(fields, service, caller_of(self._socket))
            self.init = read_init(fields, files.path_of, service.adapters, self._model)
            self.world = attempt.enter_context(service.start_world(**self.init.arguments, cache_salt=salt))
        still: Any = self.world.still_action
        self.actions = ActionQueue(still.tolist())
        if self.init.script is not None:
            with in_clients_words(dict.fromkeys(("payload", "actions"), "action_rows")):
                self.actions.add(self._checked(Event(read_rows(self.init.script), is_script=True)))

    # Steering

    async def _listen(self) -> None:
        """A faulty event gets an error, and changes nothing."""
        with suppress(WebSocketDisconnect):
            while True:
                message = await self._receive()
                try:
                    self.actions.add(await in_thread(self._read_event, message))
                except ValueError as error:
                    await self._send([error_reply(ApiError.of(error).message)])
                else:
                    self._active_at = time.monotonic()

    def _read_event(self, message: bytes) -> Event:
        with in_clients_words({"actions": "payload"}):
            return self._checked(read_event(self._unpacked(message)))

    def _checked(self, event: Event) -> Event:
        self.world.check_actions(event.rows)
        return event

    # Streaming

    async def _stream(self) -> None:
        due_at = time.monotonic()
        for index in islice(count(), self.init.max_chunks):
            if self.actions.has_script:
                self._active_at = time.monotonic()
            if self._idle_seconds_left() <= 0:
                raise self._idle_error()
            seconds: dict[str, float] = {}
            with _timed(seconds, "scheduler_forward"):
                event_id, rows = self.actions.event_id, self.actions.take(self.world.frames_per_step)
                frames = await in_thread(self._step, rows, index == 0)
            with _timed(seconds, "pace_wait"):
                await asyncio.sleep(min(due_at - time.monotonic(), self._idle_seconds_left()))
            if self.init.is_paced:
                due_at = max(due_at, time.monotonic()) + len(frames) / self.world.fps
            await self._send_chunk(Chunk(self._id, index, event_id, frames), seconds)

    def _step(self, rows: list[list[float]], is_first: bool) -> list[Any]:
        if self._model.window_frames is None:  # Its K/V grows with every frame.
            self._service.limits.require("max_frames", self.world.num_frames + len(rows), "The world's length")
        first_frame = [self.world.frame] if is_first else []
        return first_frame + self.world.step(rows)

    async def _send_chunk(self, chunk: Chunk, seconds: dict[str, float]) -> None:
        encoding = self.init.encoding
        with _timed(seconds, "raw_payload_build"):
            replies = await in_thread(lambda: list(frame_replies(chunk, encoding)))
        with _timed(seconds, "ws_write"):
            sent_bytes = await self._send(replies)
        await self._send([stats_reply(chunk, encoding, sent_bytes=sent_bytes, seconds=seconds)])

    # The socket

    async def _receive(self) -> bytes:
        event = await self._socket.receive()
        if event["type"] != "websocket.receive":
            raise WebSocketDisconnect
        return event.get("bytes") or b""

    def _unpacked(self, message: bytes) -> dict[Any, Any]:
        self._service.limits.require("max_body_bytes", len(message), "The message's size")
        content = unpack_map(message, "SGLang")
        require_shallow(content, "The message")
        return content

    async def _send(self, replies: list[Reply]) -> int:
        """Returns the number of bytes."""
        messages = [reply if isinstance(reply, bytes) else msgpack.packb(reply) for reply in replies]
        async with self._sending:
            for message in messages:
                await self._socket.send_bytes(message)
        return sum(map(len, messages))

    def _idle_seconds_left(self) -> float:
        return self._active_at + self._service.limits.world_idle_seconds - time.monotonic()

    def _idle_error(self) -> ApiError:
        seconds = self._service.limits.world_idle_seconds
        return ApiError(408, "timeout", f"No valid message came for {seconds:,} seconds (world_idle_seconds).")


@contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    started = time.monotonic()
    yield
    seconds[phase] = time.monotonic() - started
