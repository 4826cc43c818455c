"""The `serve` row: eight clients of `omni serve` against one, and a lone request against the call itself."""

import base64
import io
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from urllib.request import Request, urlopen

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.comparison import compare
from mini.evaluate import held_out
from omni_pipelines import Cosmos3ImagePipeline

_IMAGES, _CLIENTS = 64, 8
_PROMPTS = [prompt for prompt, _ in held_out(_IMAGES, solids=1)]


def serve_row(repeats: int) -> bool:
    """Both sides have warm text caches, as a running server has."""
    pipeline = Cosmos3ImagePipeline.from_pretrained("mini")
    pipeline.set_progress_bar_config(disable=True)
    latencies: dict[int, list[float]] = {1: [], _CLIENTS: []}

    def call_itself(number: int) -> bytes:
        buffer = io.BytesIO()
        pipeline(_PROMPTS[number], seed=number).images[0].save(buffer, "PNG", compress_level=1)  # as the server does
        return buffer.getvalue()

    with _server() as address:

        def all_images(clients: int) -> Tensor:
            def timed_request(number: int) -> Tensor:
                started = time.perf_counter()
                file = _request(address, number)
                latencies[clients].append(time.perf_counter() - started)
                return _pixels(file)

            with ThreadPoolExecutor(clients) as pool:
                return torch.stack(list(pool.map(timed_request, range(_IMAGES))))

        all_images(_CLIENTS), call_itself(0)
        latencies[_CLIENTS].clear()
        many = compare(partial(all_images, _CLIENTS), partial(all_images, 1), repeats)
        lone = compare(lambda: _pixels(_request(address, 0)), lambda: _pixels(call_itself(0)), 10 * repeats)

    print(replace(many, peer="one client"))
    for clients, seconds in latencies.items():
        median, slow = statistics.median(seconds), np.percentile(seconds, 99)
        print(f"  latency with {clients} of them: median {median:.3g} s, 99th percentile {slow:.3g} s")
    print("  a lone request:", replace(lone, peer="the call and its PNG"))
    return max(many.error, lone.error) < 1e-3  # A few pixels round to the next of 256 levels.


def _request(address: str, number: int) -> bytes:
    body = json.dumps({"prompt": _PROMPTS[number], "seed": number}).encode()
    with urlopen(Request(f"{address}/v1/images/generations", body, {"Content-Type": "application/json"})) as reply:
        return base64.b64decode(json.load(reply)["data"][0]["b64_json"])


def _pixels(file: bytes) -> Tensor:
    return torch.from_numpy(np.array(Image.open(io.BytesIO(file))))


@contextmanager
def _server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "omni_pipelines.apps.cli", "serve", "--device", "cpu", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"{address}/health"):
                    break
                time.sleep(0.2)
            yield address
        finally:
            process.terminate()
