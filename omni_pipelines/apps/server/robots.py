"""OpenPI's websocket: each observation is answered with a chunk of actions."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.requests import ClientDisconnect

from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.robot_messages import holds_only_numbers, pack, unpack
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.work_queue import in_thread, until
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.recipes import DROID_POLICY

_POLICY_VIOLATION, _INTERNAL_ERROR = 1008, 1011  # a websocket's close codes
_MOST_AHEAD = 64  # messages that may wait on one connection
_MOST_STATE_VALUES = 2**16
_JOINTS, _GRIPPER = "observation/joint_position", "observation/gripper_position"
_CAMERAS = {
    "image": "observation/wrist_image_left",
    "left_image": "observation/exterior_image_1_left",
    "right_image": "observation/exterior_image_2_left",
}
_VLLM_METADATA = {
    "image_resolution": [540, 640],
    "n_external_cameras": 2,
    "needs_wrist_camera": True,
    "needs_stereo_camera": False,
    "needs_session_id": True,
    "action_space": "joint_position",
}


def robot_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.websocket("/")
    async def as_nvidia(socket: WebSocket) -> None:
        async def answer(message: bytes) -> None:
            started = time.perf_counter()
            observation = await in_thread(partial(unpack, message))
            actions = await _act(service, observation, caller_of(socket))
            timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
            await socket.send_bytes(pack({"action": actions, "server_timing": timing}))

        async def refuse(message: str) -> None:
            await socket.send_text(message)
            await socket.close(_INTERNAL_ERROR)
            raise WebSocketDisconnect

        await _converse(service, socket, {}, answer, refuse)

    @router.websocket("/v1/realtime/robot/openpi")
    async def as_vllm_omni(socket: WebSocket) -> None:
        async def answer(message: bytes) -> None:
            observation = await in_thread(partial(unpack, message))
            endpoint = observation.get("endpoint")
            if isinstance(endpoint, str) and endpoint == "reset":  # No state is kept between observations.
                await socket.send_bytes(pack({"status": "reset successful"}))
            else:
                await socket.send_bytes(pack(await _act(service, observation, caller_of(socket))))

        async def refuse(message: str) -> None:
            await socket.send_bytes(pack({"type": "error", "message": message}))

        await _converse(service, socket, _VLLM_METADATA, answer, refuse)

    return router


async def _converse(
    service: Service,
    socket: WebSocket,
    metadata: dict[str, Any],
    answer: Callable[[bytes], Awaitable[None]],
    refuse: Callable[[str], Awaitable[None]],
) -> None:
    """One task listens while another answers, so that a client that leaves cancels its work."""
    messages: asyncio.Queue[bytes] = asyncio.Queue()
    waiting_bytes = 0

    async def listen() -> None:
        """It never waits for room, since it would then not see the client leave."""
        nonlocal waiting_bytes
        while (event := await socket.receive())["type"] == "websocket.receive":
            if messages.qsize() >= _MOST_AHEAD or waiting_bytes > service.limits.max_body_bytes:
                await socket.close(_POLICY_VIOLATION, "Too many messages were sent ahead of their answers.")
                return
            message = event.get("bytes") or b""
            waiting_bytes += len(message)
            messages.put_nowait(message)

    async def answer_all() -> None:
        nonlocal waiting_bytes
        while True:
            message = await messages.get()
            waiting_bytes -= len(message)
            try:
                service.limits.require("max_body_bytes", len(message), "The message's size")
                await answer(message)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await refuse(ApiError.of(error).message)

    with suppress(ClientDisconnect, WebSocketDisconnect):
        await socket.accept()
        await socket.send_bytes(pack(metadata))
        await until(listen(), answer_all())


async def _act(service: Service, observation: dict[Any, Any], caller: str) -> np.ndarray:
    with service.queue.place(), in_clients_words(_cameras(observation) | {"state": _JOINTS}):
        plan = await in_thread(
            lambda: service.plan("action", _arguments(service, observation) | {"cache_salt": caller})
        )
        output = await service.generate(plan)
    return output.actions[0].numpy()


def _cameras(observation: dict[Any, Any]) -> dict[str, str]:
    """The observation's key for each of our image arguments."""
    return {"image": "observation/image"} if "observation/image" in observation else _CAMERAS


def _arguments(service: Service, observation: dict[Any, Any]) -> dict[str, Any]:
    """A checkpoint that is no policy itself is run as a DROID policy would be."""
    images = {name: _array(observation, key) for name, key in _cameras(observation).items()}  # never a path
    for name, image in images.items():
        channels = min(3, *image.shape) if image.ndim > 2 else 1
        service.limits.require("max_input_pixels", image.size // channels, Message("The size of `{}`", name))
    joints, gripper = _array(observation, _JOINTS), _array(observation, _GRIPPER)
    if joints.size > _MOST_STATE_VALUES:
        raise ArgumentError("`{}` has {:,} values, and the limit is {:,}.", _JOINTS, joints.size, _MOST_STATE_VALUES)
    state = [*np.atleast_2d(joints)[-1].ravel().tolist(), gripper.ravel()[-1].item()]  # the latest of each
    prompt, seed = observation.get("prompt"), observation.get("seed")
    if not isinstance(prompt, str) or not prompt.strip():  # A misnamed key must not move the arm uninstructed.
        raise ArgumentError("The observation needs `prompt`, with the instruction as text.")
    if not isinstance(seed, int | np.integer | None):
        raise ArgumentError("`seed` should be a whole number.")
    defaults = {} if service.pipeline("action").defaults.policy else DROID_POLICY
    return defaults | images | {"prompt": prompt, "seed": seed, "state": state, "output_type": "actions"}


def _array(observation: dict[Any, Any], key: str) -> np.ndarray:
    if holds_only_numbers(observation.get(key)):
        with suppress(ValueError):  # for lists of unequal lengths
            values = np.array(observation[key])
            if values.size and values.dtype.kind in "fiu":
                return values
    raise ArgumentError("The observation needs `{}`, as an array of numbers.", key)
