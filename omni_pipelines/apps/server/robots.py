"""OpenPI's websocket: each observation is answered with a chunk of actions."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from starlette.requests import ClientDisconnect

from omni_pipelines import Plan
from omni_pipelines.apps.server.callers import caller_of
from omni_pipelines.apps.server.errors import ApiError, in_clients_words
from omni_pipelines.apps.server.robot_messages import holds_only_numbers, pack, unpack
from omni_pipelines.apps.server.service import Service, service_of
from omni_pipelines.apps.server.work_queue import in_thread, until
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.recipes import DROID_POLICY

Observation = dict[Any, Any]
router = APIRouter(tags=["Robots"])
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


@router.websocket("/")
async def as_nvidia(socket: WebSocket) -> None:
    """OpenPI's protocol for DROID policies, with the replies of NVIDIA's server.

    Each observation is answered with a chunk of actions. A client may send 64 messages ahead of their answers, within
    `max_body_bytes`. A list or map in a message may have 4,096 items.
    """

    async def answer(observation: Observation) -> Any:
        started = time.perf_counter()
        actions = await _act(socket, observation)
        return {"action": actions, "server_timing": {"infer_ms": 1000 * (time.perf_counter() - started)}}

    async def refuse(message: str) -> None:
        await socket.send_text(message)
        await socket.close(status.WS_1011_INTERNAL_ERROR)
        raise WebSocketDisconnect

    await _converse(socket, {}, answer, refuse)


@router.websocket("/v1/realtime/robot/openpi")
async def as_vllm_omni(socket: WebSocket) -> None:
    """The same protocol, with the replies of vLLM-Omni."""

    async def answer(observation: Observation) -> Any:
        endpoint = observation.get("endpoint")
        if isinstance(endpoint, str) and endpoint == "reset":  # No state is kept between observations.
            return {"status": "reset successful"}
        return await _act(socket, observation)

    async def refuse(message: str) -> None:
        await socket.send_bytes(pack({"type": "error", "message": message}))

    await _converse(socket, _VLLM_METADATA, answer, refuse)


async def _converse(
    socket: WebSocket,
    metadata: dict[str, Any],
    answer: Callable[[Observation], Awaitable[Any]],
    refuse: Callable[[str], Awaitable[None]],
) -> None:
    """One task listens while another answers, so that a client that leaves cancels its work."""
    limits = service_of(socket).limits
    messages: asyncio.Queue[bytes] = asyncio.Queue()
    waiting_bytes = 0

    async def listen() -> None:
        """It never waits for room, since it would then not see the client leave."""
        nonlocal waiting_bytes
        while (event := await socket.receive())["type"] == "websocket.receive":
            if messages.qsize() >= _MOST_AHEAD or waiting_bytes > limits.max_body_bytes:
                reason = "Too many messages were sent ahead of their answers."
                await socket.close(status.WS_1008_POLICY_VIOLATION, reason)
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
                limits.require("max_body_bytes", len(message), "The message's size")
                observation = await in_thread(unpack, message)
                await socket.send_bytes(pack(await answer(observation)))
            except WebSocketDisconnect:
                raise
            except Exception as error:
                await refuse(ApiError.of(error).message)

    with suppress(ClientDisconnect, WebSocketDisconnect):
        await socket.accept()
        await socket.send_bytes(pack(metadata))
        await until(listen(), answer_all())


async def _act(socket: WebSocket, observation: Observation) -> np.ndarray:
    service = service_of(socket)
    client_names = _cameras(observation) | {"state": _JOINTS}
    with service.queue.place():
        with in_clients_words(client_names):
            plan = await in_thread(_plan, service, observation, caller_of(socket))
        output = await service.generate(plan, client_names)
    return output.actions[0].numpy()


def _cameras(observation: Observation) -> dict[str, str]:
    """The observation's key for each of our image arguments."""
    return {"image": "observation/image"} if "observation/image" in observation else _CAMERAS


def _plan(service: Service, observation: Observation, caller: str) -> Plan[Any]:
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
    arguments = defaults | images | {"prompt": prompt, "seed": seed, "state": state, "output_type": "actions"}
    return service.plan("action", **arguments, cache_salt=caller)


def _array(observation: Observation, key: str) -> np.ndarray:
    if holds_only_numbers(observation.get(key)):
        with suppress(ValueError):  # for lists of unequal lengths
            values = np.array(observation[key])
            if values.size and values.dtype.kind in "fiu":
                return values
    raise ArgumentError("The observation needs `{}`, as an array of numbers.", key)
