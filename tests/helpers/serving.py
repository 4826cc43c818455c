"""The real server on a loopback port, in this process or in one of its own."""

import base64
import io
import socket
import threading
import time
from contextlib import contextmanager, suppress
from functools import cached_property

import openai
import requests
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from omni_pipelines import build_app
from omni_pipelines.apps.server.running import Server
from omni_pipelines.apps.sites import as_list
from tests.helpers.processes import omni


class Client:
    """`openai` is the real client. `get` and `post` are those of requests, for a path."""

    def __init__(self, port, api_key=None):
        self.port, self.address = port, f"http://127.0.0.1:{port}"
        self.api_key = api_key or "none"
        self.headers = {"Authorization": f"Bearer {self.api_key}"}  # Both clients are then the same caller.

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.address}/v1", api_key=self.api_key, max_retries=0)

    def get(self, path, **options):
        return requests.get(self.address + path, **{"headers": self.headers, "timeout": 120} | options)

    def post(self, path, **options):
        return requests.post(self.address + path, **{"headers": self.headers, "timeout": 120} | options)

    def delete(self, path, **options):
        return requests.delete(self.address + path, **{"headers": self.headers, "timeout": 120} | options)

    def draw(self, **fields):
        return self.post("/v1/images/generations", json={"prompt": "a red cube", "seed": 0} | fields)

    def finished(self, reply):
        """The job that this reply started, once it has ended."""
        assert reply.status_code == 200, reply.text
        path = f"/v1/videos/{reply.json()['id']}"
        its_caller = {"Authorization": reply.request.headers.get("Authorization")}
        until(lambda: self.get(path, headers=its_caller).json()["status"] in ("completed", "failed"))
        return self.get(path, headers=its_caller).json()

    def metric(self, name):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def is_up(self):
        with suppress(requests.ConnectionError):
            return self.get("/health").ok
        return False


def until(is_true, seconds=120):
    deadline = time.monotonic() + seconds
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def running_server(app):
    server = Server(app, grace_seconds=0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield server, listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serving(*models, **options):
    first_key, *_ = as_list(options.get("api_key") or "none")
    with running_server(build_app(*models, **options)) as (_, port):
        yield Client(port, first_key)


@contextmanager
def served_by_the_command(*flags, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        client = Client(probe.getsockname()[1])
    with omni("serve", "--port", client.port, *flags, **options) as process:
        until(lambda: client.is_up() or not process.is_alive())
        assert process.is_alive(), process.said()
        yield client, process


def png(picture):
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def picture_of(b64_json):
    return Image.open(io.BytesIO(base64.b64decode(b64_json)))
