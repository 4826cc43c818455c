"""Clients that stall, or send or read a little now and then."""

import asyncio
import select
import socket
from contextlib import ExitStack, contextmanager, suppress

import pytest
from starlette.responses import Response, StreamingResponse

from omni_pipelines import ServerLimits, build_app
from omni_pipelines.apps.server import watchdog
from omni_pipelines.apps.server.patience import LEAST_BYTES_PER_SECOND, Patience
from tests.helpers.serving import Client, running_server, serving, until

SMALL = {"size": "32x32", "num_inference_steps": 1}
UPLOAD = b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
DROP = b"1\r\n \r\n"  # a chunk of one byte


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


def connected(port, data):
    link = socket.create_connection(("127.0.0.1", port), timeout=60)
    link.sendall(data)
    return link


def answer_while_dripping(link, drop):
    """The start of the reply, which is empty if the server has closed the connection."""
    with suppress(ConnectionError):
        for _ in range(600):
            if select.select([link], [], [], 0.1)[0]:
                return link.recv(12)
            link.sendall(drop)
        pytest.fail("The server kept the connection open.")
    return b""


@contextmanager
def with_large_replies(pipe, **limits):
    """A server with two more routes, whose replies no socket's buffer holds."""
    app = build_app(pipe, limits=ServerLimits(**limits))

    async def endless():
        with app.state.service.queue.place():
            while True:
                yield bytes(2**16)
                await asyncio.sleep(0)

    app.add_route("/whole", lambda _: Response(bytes(2**25)))
    app.add_route("/endless", lambda _: StreamingResponse(endless()))
    with running_server(app) as (server, port):
        yield server, port


def test_a_client_is_waited_for_as_long_as_it_keeps_the_pace():
    async def waits_until_given_up(bytes_each_time):
        patience = Patience(idle_seconds=0.5)
        for count in range(12):
            try:
                async with patience.waiting():
                    await asyncio.sleep(0.25)
            except TimeoutError:
                return count
            patience.credit(bytes_each_time)
        return None

    async def both():
        return await asyncio.gather(waits_until_given_up(1), waits_until_given_up(LEAST_BYTES_PER_SECOND))

    dripping, steady = asyncio.run(both())
    assert dripping <= 10 and steady is None


def test_slow_uploads_hold_no_place_in_the_queue(ours):
    with serving(ours("mini"), limits=ServerLimits(queue_size=1)) as client, ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(connected(client.port, UPLOAD + DROP))
        assert client.draw(**SMALL).ok


def test_unfinished_uploads_share_a_budget_that_leaves_small_requests_alone(ours):
    large_chunk = b"1000\r\n" + bytes(4096) + b"\r\n"
    with serving(ours("mini"), limits=ServerLimits(queue_size=1, max_body_bytes=4100)) as client, ExitStack() as stack:
        links = [stack.enter_context(connected(client.port, UPLOAD + large_chunk)) for _ in range(2)]
        (refused,), _, _ = select.select(links, [], [], 60)
        assert refused.recv(12) == b"HTTP/1.1 429"
        assert client.draw(**SMALL).ok


def test_headers_and_bodies_that_drip_are_ended(ours):
    with serving(ours("mini"), limits=ServerLimits(idle_seconds=1)) as client:
        with connected(client.port, b"") as silent, connected(client.port, b"GET /health HTTP/1.1\r\nX-Long: ") as link:
            assert answer_while_dripping(link, b"a") == silent.recv(1) == b""
        with connected(client.port, UPLOAD) as link:
            assert answer_while_dripping(link, DROP) == b"HTTP/1.1 408"


def test_too_many_silent_connections_lose_the_oldest(ours, monkeypatch):
    monkeypatch.setattr(watchdog, "_MOST_STALLED", 2)
    with serving(ours("mini"), limits=ServerLimits(idle_seconds=600)) as client, ExitStack() as stack:
        links = [stack.enter_context(connected(client.port, b"GET /")) for _ in range(3)]
        closed, _, _ = select.select(links, [], [], 60)
        assert len(closed) == 1


@pytest.mark.parametrize("path", ["/whole", "/endless"])
def test_a_reader_that_stalls_is_dropped(ours, path):
    with with_large_replies(ours("mini"), idle_seconds=1) as (server, port), connected(port, get(path)) as link:
        assert link.recv(12) == b"HTTP/1.1 200"
        until(lambda: not server.server_state.connections, 60)
        until(lambda: Client(port).metric("omni_requests_admitted") == 0, 60)


def test_no_client_outlasts_the_grace_period(ours):
    with with_large_replies(ours("mini"), idle_seconds=600) as (server, port), ExitStack() as stack:
        starts = [b"GET /", UPLOAD, UPLOAD, get("/whole"), get("/endless")]
        _, _, dripping, *readers = [stack.enter_context(connected(port, start)) for start in starts]
        assert [link.recv(12) for link in readers] == [b"HTTP/1.1 200"] * 2
        server.should_exit = True
        assert answer_while_dripping(dripping, DROP) == b"HTTP/1.1 503"
        until(lambda: not server.server_state.connections and not server.server_state.tasks, 60)
