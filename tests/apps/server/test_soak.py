"""Mixed requests from many clients, a tenth of them bad or abandoned. SOAK_REQUESTS=2000 makes it long."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
import psutil
import requests
import torch

from omni_pipelines import Cosmos3VideoPipeline, TextPipeline
from tests.helpers.media import read_clip, smooth_frames
from tests.helpers.serving import picture_of, png, served_by_the_command, until

COUNT = int(os.environ.get("SOAK_REQUESTS", 160))
CLIENTS, VARIANTS = 16, 7
(IMAGE,) = smooth_frames(1, 32, 32)


def test_no_wrong_result_no_5xx_and_no_growth(ours, llm_folder, tmp_path):
    images, llm = ours("mini"), TextPipeline.from_pretrained(llm_folder("qwen2"))
    videos = ours("mini", Cosmos3VideoPipeline)

    def call(n):
        colour = ("red", "green", "blue")[n % VARIANTS % 3]
        return {"prompt": f"a {colour} cube", "seed": n % VARIANTS, "width": 32, "height": 32, "num_inference_steps": 3}

    @cache
    def expected(kind, n):
        if kind == "video":
            return np.int16(read_clip(*videos(**call(n), num_frames=3).save(tmp_path / "expected.mp4")))
        if kind == "text":
            return llm(call(n)["prompt"], max_new_tokens=6).texts[0], llm.embed(call(n)["prompt"])[0]
        return np.int16(images(**call(n), **({"image": IMAGE, "strength": 0.7} if kind == "edit" else {})).images[0])

    def assert_video(reply, n):
        """Rounding in a shared forward pass may change what H.264 keeps, by much less than another seed would."""
        distances = [
            np.abs(read_clip(io.BytesIO(reply.content)) - expected("video", x)).mean() for x in range(VARIANTS)
        ]
        assert np.argmin(distances) == n % VARIANTS

    def ask(n):
        kind, variant = n % 20, n % VARIANTS
        if kind == 0:
            bad = [{"size": "9999x9999"}, {"seed": "x"}, {"image": "data:;base64,AAAA"}, {"guidance_scale": 1e200}]
            assert client.draw(**bad[n // 20 % 4]).status_code == 400
        elif kind == 1:
            with suppress(requests.Timeout):
                path = ("images/generations", "videos/sync")[n // 20 % 2]
                assert client.post(f"/v1/{path}", json=call(n) | {"num_inference_steps": 200}, timeout=0.05).ok
        elif kind == 2:
            assert_video(client.post("/v1/videos/sync", data=call(n) | {"num_frames": 3}), n)
        elif kind == 3:
            job = client.finished(client.post("/v1/videos", json=call(n) | {"num_frames": 3}))
            assert_video(client.get(f"/v1/videos/{job['id']}/content"), n)
        elif kind < 8:
            reply = client.post("/v1/completions", json={"prompt": call(n)["prompt"], "max_tokens": 6})
            assert reply.json()["choices"][0]["text"] == expected("text", variant)[0]
        elif kind < 10:
            (row,) = client.post("/v1/embeddings", json={"input": call(n)["prompt"]}).json()["data"]
            assert torch.allclose(torch.tensor(row["embedding"]), expected("text", variant)[1], atol=1e-4)
        else:
            edit = {"data": call(n) | {"strength": 0.7}, "files": {"image": png(IMAGE)}}
            reply = client.post("/v1/images/edits", **edit) if kind < 12 else client.draw(**call(n))
            served = np.int16(picture_of(reply.json()["data"][0]["b64_json"]))
            assert np.abs(served - expected("edit" if kind < 12 else "image", variant)).max() <= 1

    for kind in ("video", "text", "edit", "image"):
        for variant in range(VARIANTS):
            expected(kind, variant)
    memory, folders = [], []
    environment = {"TMPDIR": str(tmp_path)}
    flags = ("--max-stored-bytes", 2**20, "--llm", llm_folder("qwen2"))
    with served_by_the_command(*flags, environment=environment) as (client, process):
        for quarter in np.array_split(range(COUNT), 4):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(ask, quarter.tolist()))
            until(lambda: client.metric("omni_requests_admitted") == client.metric("omni_calls_running") == 0)
            memory.append(psutil.Process(process.pid).memory_info().rss >> 20)
            folders.append(len(list(tmp_path.glob("omni-request-*"))))
        assert 'status="5' not in client.get("/metrics").text and "Traceback" not in process.said()
    print(f"After each quarter: {memory} MiB, {folders} folders")
    assert memory[-1] < 1.15 * memory[1] and 0 < max(folders) <= 16
