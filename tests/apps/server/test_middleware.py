"""What every request passes through."""

import asyncio
import socket
from unittest import mock

import pytest

from omni_pipelines import ServerLimits
from omni_pipelines.apps.server.callers import Callers
from omni_pipelines.apps.server.middleware import AuthMiddleware
from tests.helpers.serving import serving


def test_a_stalled_upload_is_ended_but_a_long_render_is_not_cut_off(ours):
    with serving(ours("mini"), limits=ServerLimits(queue_size=1, idle_seconds=1)) as client:
        with socket.create_connection(("127.0.0.1", client.port), timeout=60) as link:
            link.sendall(b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
            assert link.recv(12) == b"HTTP/1.1 408"
        assert client.draw(size="128x128", num_inference_steps=200).ok


def test_a_cancellation_that_comes_as_a_send_ends_is_not_lost():
    async def streaming(scope, receive, send):
        await send({"type": "http.response.body"})
        await asyncio.sleep(0)

    async def answer():
        task = asyncio.current_task()

        async def send_as_the_client_leaves(message):
            task.cancel()

        gate = AuthMiddleware(streaming, mock.Mock(limits=ServerLimits()), Callers([]))
        await gate({"type": "http", "path": "/health", "headers": []}, None, send_as_the_client_leaves)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(answer())
