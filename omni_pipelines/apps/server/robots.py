"""OpenPI's websocket: each observation is answered with a chunk of actions."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from threading import Event
from typing import Any

import msgpack
import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.requests import ClientDisconnect

from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.service import Service
from omni_pipelines.apps.server.work_queue import in_thread, until
from omni_pipelines.spec.recipes import DROID_POLICY

_INTERNAL_ERROR = 1011  # a websocket's close code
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
            actions = await _act(service, _unpack(message))
            timing = {"infer_ms": 1000 * (time.perf_counter() - started)}
            await socket.send_bytes(_pack({"action": actions, "server_timing": timing}))

        async def refuse(message: str) -> None:
            await socket.send_text(message)
            await socket.close(_INTERNAL_ERROR)

        await _converse(service, socket, {}, answer, refuse)

    @router.websocket("/v1/realtime/robot/openpi")
    async def as_vllm_omni(socket: WebSocket) -> None:
        async def answer(message: bytes) -> None:
            observation = _unpack(message)
            is_reset = str(observation.get("endpoint")) == "reset"  # No state is kept between observations.
            await socket.send_bytes(
                _pack({"status": "reset successful"} if is_reset else await _act(service, observation))
            )

        async def refuse(message: str) -> None:
            await socket.send_bytes(_pack({"type": "error", "message": message}))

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
    messages: asyncio.Queue[bytes] = asyncio.Queue(1)

    async def listen() -> None:
        while (message := await socket.receive())["type"] == "websocket.receive":
            await messages.put(message.get("bytes") or b"")

    async def answer_all() -> None:
        while True:
            message = await messages.get()
            try:
                service.limits.require("max_body_bytes", len(message), "The message's size")
                await answer(message)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await refuse(ApiError.of(error).message)

    with suppress(ClientDisconnect, WebSocketDisconnect):
        await socket.accept()
        await socket.send_bytes(_pack(metadata))
        await until(listen(), answer_all())


async def _act(service: Service, observation: dict[Any, Any]) -> np.ndarray:
    def act(cancel: Event) -> np.ndarray:
        return service.pipeline("action")(**arguments, cancel=cancel).actions[0].numpy()

    client_names = {"image": "observation/image"} if "observation/image" in observation else _CAMERAS
    with service.queue.place(), in_clients_words(client_names | {"state": _JOINTS}, {}):
        arguments = _arguments(service, observation)
        workload = await in_thread(lambda: service.workload("action", arguments))
        return await service.render(workload, act)


def _arguments(service: Service, observation: dict[Any, Any]) -> dict[str, Any]:
    """A checkpoint that is no policy itself is run as a DROID policy would be."""
    cameras = {"image": "observation/image"} if "observation/image" in observation else _CAMERAS
    pictures = {name: _array(observation, key) for name, key in cameras.items()}  # never text, which would be a path
    for picture in pictures.values():
        service.limits.require("max_input_pixels", picture.size // 3, "The size of `image`")
    joints, gripper = _array(observation, _JOINTS), _array(observation, _GRIPPER)
    state = [*np.atleast_2d(joints)[-1].ravel().tolist(), gripper.ravel()[-1].item()]  # the latest of each
    prompt, seed = observation.get("prompt", ""), observation.get("seed")
    if not isinstance(prompt, str) or not isinstance(seed, int | np.integer | None):
        raise ValueError("`prompt` should be text, and `seed` a whole number.")
    defaults = {} if service.pipeline("action").defaults.policy else DROID_POLICY
    return defaults | pictures | {"prompt": prompt, "seed": seed, "state": state, "output_type": "actions"}


def _array(observation: dict[Any, Any], key: str) -> np.ndarray:
    with suppress(KeyError, ValueError):
        values = np.array(observation[key])
        if values.size and values.dtype.kind in "fiu":
            return values
    raise ValueError(f"The observation needs `{key}`, as an array of numbers.")


def _pack(value: Any) -> bytes:
    def pack_array(array: np.ndarray) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}

    return msgpack.packb(value, default=pack_array)


def _unpack(message: bytes) -> dict[Any, Any]:
    try:
        observation = msgpack.unpackb(message, object_hook=_unpack_array)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise ValueError(f"The message is not OpenPI's msgpack: {error}") from None
    if not isinstance(observation, dict):
        raise ValueError("The message should be a map.")
    return observation


def _unpack_array(fields: dict[Any, Any]) -> Any:
    """OpenPI's arrays and scalars, and those of the package msgpack-numpy."""
    if not fields.keys() & {b"__ndarray__", b"__npgeneric__", b"nd"}:
        return fields
    dtype = np.dtype(fields.get(b"dtype") or fields[b"type"])
    if dtype.kind in "VOc":
        raise ValueError(f"arrays of {dtype} are not read")
    if b"__npgeneric__" in fields:
        return dtype.type(fields[b"data"])
    return np.frombuffer(fields[b"data"], dtype).reshape(fields.get(b"shape", ()))
