"""The key, files, limits, clients that leave, faults and shutting down."""

import asyncio
import gc
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import requests
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus

from omni_pipelines import Cosmos3ImagePipeline, ServerLimits, TextPipeline
from omni_pipelines.apps.server.callers import Callers
from omni_pipelines.apps.server.middleware import AuthMiddleware
from omni_pipelines.dialects.http_fields import Fields
from tests.helpers.browser import chromium
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.processes import status_of
from tests.helpers.serving import data_url, png, served_by_the_command, serving, until

SMALL = {"size": "32x32", "num_inference_steps": 2}
CLIP = SMALL | {"prompt": "a cube", "num_frames": 5}
ENDLESS = {"size": "256x256", "num_inference_steps": 10_000}
PICTURE = png(smooth_frames(1)[0])
TINY_PICTURE = data_url(png(smooth_frames(1, 16, 16)[0]))
PATIENT = ServerLimits(max_steps=10_000, queue_size=2)


@pytest.fixture(scope="module")
def client(ours):
    with serving(ours("mini"), limits=ServerLimits(max_body_bytes=2**20, max_input_pixels=1000)) as running:
        yield running


def test_the_key_guards_every_route_but_health(ours):
    with serving(ours("mini"), api_key="sesame") as client:
        for path in ("/v1/models", "/metrics", "/docs", "/openapi.json", "/v1/videos"):
            assert client.get(path).ok
            for wrong in ({}, {"Authorization": "Bearer é"}):
                assert client.get(path, headers=wrong).json()["error"]["code"] == "invalid_api_key"
        assert all(client.get(path, headers={}).ok for path in ("/health", "/healthz", "/v1/health/ready"))
        assert WebsocketClientPolicy("127.0.0.1", client.port, "sesame").get_server_metadata() == {}
        with pytest.raises(InvalidStatus):
            WebsocketClientPolicy("127.0.0.1", client.port, "wrong")


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("images/generations", {"size": "2048x2048"}, "size"),
        ("images/generations", {"size": "33x32"}, "size"),
        ("images/generations", {"n": 11}, "n"),
        ("images/generations", {"num_inference_steps": 201}, "num_inference_steps"),
        ("images/generations", {"response_format": "url"}, "response_format"),
        ("images/generations", {"extra_params": {"system_prompt": "Be brief."}}, "system_prompt"),
        ("images/generations", {"lora": {"name": "x", "path": "x.safetensors"}}, "lora"),
        ("images/generations", {"upsample": "someone/model"}, "upsample"),
        ("images/generations", {"fps": 24}, "fps"),
        ("images/generations", {"model": "dall-e-3"}, "model"),
        ("images/generations", {"prompt": None}, "prompt"),
        ("images/generations", {"step_cache": "tuned.json"}, "step_cache"),
        ("images/edits", {}, "image"),
        ("images/edits", {"image": TINY_PICTURE, "mask": TINY_PICTURE, "n": 4}, "n"),
        ("images/edits", {"image": "data:;base64,AAAA", "strength": 0.5}, "image"),
        ("videos", {"num_frames": 405}, "num_frames"),
        ("videos", {"seconds": 100}, "seconds"),
        ("videos", {"sound_duration": 60}, "sound_duration"),
        ("videos", {"input_reference": __file__}, "input_reference"),
        ("videos", {"video_reference": {"video_url": "http://127.0.0.1:9/a.mp4"}}, "video_reference"),
        ("videos/sync", {"generate_sound": True}, "generate_sound"),
    ],
)
def test_a_refusal_names_its_field(client, path, fields, param):
    reply = client.post(f"/v1/{path}", json={"prompt": "a cube"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text
    assert "omni-request" not in reply.text


def test_bodies_that_are_too_large_or_no_json(client):
    path = "/v1/images/generations"
    assert client.post(path, data=b"x" * (2**20 + 1)).status_code == 413
    assert client.post(path, data=(b"x" * 2**16 for _ in range(17))).status_code == 413
    for body in (b"", b"[]", b'{"prompt": "\\ud800"}', b'{"seed": NaN}', b"[" * 10_000):
        assert client.post(path, data=body).json()["error"]["code"] == "invalid_request"
    for upload, named in ((PICTURE, "max_input_pixels"), (b"ffconcat version 1.0\nfile 0000\n", "playlist")):
        assert named in client.post("/v1/videos", data=CLIP, files={"input_reference": upload}).text
    assert client.get("/v1/videos?limit=x").json()["error"]["param"] == "limit"
    assert client.get("/nowhere").json()["error"]["code"] == "not_found"


def test_files_are_read_only_under_the_named_folder(ours, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for path in (allowed / "in.png", tmp_path / "out.png", tmp_path / "allowed-too.png"):
        path.write_bytes(PICTURE)
    (allowed / "link.png").symlink_to(tmp_path / "out.png")
    with serving(ours("mini"), allowed_local_media_path=allowed) as client:
        edit = partial(client.draw, **SMALL, strength=1)
        assert edit(image="in.png").ok and edit(image=(allowed / "in.png").as_uri()).ok
        outside = ["link.png", "../out.png", f"{allowed}-too.png", (tmp_path / "out.png").as_uri(), "absent.png", "\0"]
        (message,) = {edit(image=path).json()["error"]["message"] for path in outside}
    assert message == "`image` is no file in the folder that this server may read."


def test_a_url_is_fetched_only_if_that_is_allowed(ours, client, tmp_path):
    (tmp_path / "in.png").write_bytes(PICTURE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever).start()
        edit = SMALL | {"strength": 1, "url": f"http://127.0.0.1:{web.server_port}/in.png"}
        with serving(ours("mini"), allow_urls=True) as allowing:
            statuses = [allowing.draw(**edit).status_code, client.draw(**edit).status_code]
        web.shutdown()
    assert statuses == [200, 400]


def test_the_guardrail_stays_on_and_refuses_one_request_alone(ours):
    class Fussy:
        def check_video_safety(self, frames):
            return frames

        def check_text_safety(self, prompt):
            return "secret" not in prompt

    guarded = Cosmos3ImagePipeline.from_pipe(ours("mini"), safety_checker=Fussy())
    prompts = ["a cube", "a cone", "a secret", "a sphere"]
    with serving(guarded) as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: client.draw(**SMALL, prompt=prompt, guardrails=False), prompts))
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200]
    assert replies[2].json()["error"]["code"] == "content_policy_violation"
    assert "cannot turn the guardrail off" in replies[0].headers["X-Omni-Warning"]


def test_a_request_that_runs_out_of_memory_fails_alone(client, ours):
    def fail_if_wide(_, args):
        if args[0][0].segments[0].latents.shape[-1] > 8:
            raise torch.OutOfMemoryError

    with ours("mini").transformer.register_forward_pre_hook(fail_if_wide), ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda size: client.draw(size=size), ["32x32", "256x32", "48x32"]))
        job = client.finished(client.post("/v1/videos", json=CLIP | {"size": "256x32"}))
    assert [reply.status_code for reply in replies] == [200, 507, 200]
    assert replies[1].headers["X-Should-Retry"] == "false" and job["error"]["code"] == "out_of_memory"
    assert client.get(f"/v1/videos/{job['id']}/content").status_code == 422


def test_a_client_that_leaves_cancels_its_work(ours):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8000, "n": 10, "ignore_eos": True}
    asked = [("images/generations", CLIP | ENDLESS | {"num_frames": None}), ("videos/sync", CLIP | ENDLESS)]
    with serving(ours("mini"), TextPipeline.from_pipe(ours("mini")), limits=PATIENT) as client:
        for path, body in [*asked, ("chat/completions", chat)]:
            with pytest.raises(requests.Timeout):
                client.post(f"/v1/{path}", json=body, timeout=0.5)
            until(lambda: client.metric("omni_requests_admitted") == client.metric("omni_calls_running") == 0, 20)
        with client.post("/v1/chat/completions", json=chat | {"stream": True}, stream=True) as stream:
            assert stream.ok and client.metric("omni_calls_running") == 1
        until(lambda: client.metric("omni_calls_running") == 0, 20)


def test_a_stalled_upload_is_ended_but_a_long_render_is_not_cut_off(ours):
    with serving(ours("mini"), limits=ServerLimits(queue_size=1, idle_seconds=1)) as client:
        with socket.create_connection(("127.0.0.1", client.port), timeout=60) as link:
            link.sendall(b"POST /v1/videos HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
            assert link.recv(12) == b"HTTP/1.1 408"
        assert client.draw(size="128x128", num_inference_steps=200).ok


@pytest.mark.filterwarnings("ignore:.*(videos|Sora)")
def test_a_list_goes_on_after_a_deleted_job_and_no_job_keeps_an_unused_field(ours):
    with serving(ours("mini")) as client:
        fields = CLIP | {"notes": "x" * 2**20}
        ids = [client.finished(client.post("/v1/videos", data=fields))["id"] for _ in range(3)]
        gc.collect()
        assert not any(type(kept) is Fields and "notes" in kept._ignored for kept in gc.get_objects())
        deleted = [client.openai.videos.delete(job.id).id for job in client.openai.videos.list(limit=2)]
    assert deleted == ids[::-1]


def test_a_job_states_the_size_of_the_video_that_it_made(ours, tmp_path):
    video = write_clip(tmp_path / "in.mp4", smooth_frames(3, 36, 52)).read_bytes()
    fields = {"prompt": "a green cone", "strength": 1, "num_inference_steps": 1}
    with serving(ours("mini")) as client:
        job = client.finished(client.post("/v1/videos", data=fields, files={"input_reference": video}))
    assert job["size"] == "52x36"


def test_a_full_queue_progress_and_deleting_a_running_job(ours):
    with serving(ours("mini"), limits=PATIENT) as client:
        long = CLIP | {"size": "64x64", "num_inference_steps": 1000}
        paths = [f"/v1/videos/{client.post('/v1/videos', json=long).json()['id']}" for _ in range(2)]
        assert client.draw(**SMALL).status_code == 429
        until(lambda: 0 < client.get(paths[0]).json()["progress"] < 95)
        assert client.get(f"{paths[0]}/content").status_code == 404
        assert all(client.delete(path).ok for path in paths)
        until(lambda: client.draw(**SMALL).ok, 20)


def test_finished_clips_have_a_budget_and_expire(ours, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with serving(ours("mini"), limits=ServerLimits(max_stored_bytes=2**17)) as client:
        ids = [client.finished(client.post("/v1/videos", json=CLIP))["id"] for _ in range(3)]
        assert [job["id"] for job in client.get("/v1/videos?order=asc").json()["data"]] == ids[1:]
        assert len(list(tmp_path.glob("*/*.mp4"))) == 2
    assert not list(tmp_path.iterdir())
    with serving(ours("mini"), limits=ServerLimits(keep_seconds=1)) as client:
        path = f"/v1/videos/{client.post('/v1/videos', json=CLIP).json()['id']}"
        until(lambda: client.get(path).status_code == 404)
        assert not list(tmp_path.iterdir())


def test_the_docs_page_works_without_a_network(client):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{client.address}/docs")
        expect(page.get_by_text("/v1/videos/sync").first).to_be_visible(timeout=60_000)
    assert "guidance_scale" in json.dumps(client.get("/openapi.json").json()["paths"]["/v1/images/generations"])


def test_the_command_ends_cleanly_and_logs_no_prompt(tmp_path):
    flags = ("--grace-seconds", 0.5, "--max-steps", 10_000)
    with served_by_the_command(*flags, environment={"TMPDIR": str(tmp_path)}) as (client, process):
        assert client.draw(**SMALL, prompt="a private cube").ok
        client.post("/v1/videos", json=CLIP | ENDLESS)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(client.draw, **ENDLESS)
            until(lambda: client.metric("omni_calls_running") == 2)
            os.kill(process.pid, signal.SIGTERM)
            assert running.result().json()["error"]["code"] == "shutting_down"
        assert status_of(process) in (0, -signal.SIGTERM)
        assert "For chat, add --llm" in process.said()  # mini's reasoner is untrained.
        assert "private" not in process.said() and "Traceback" not in process.said()
    assert not list(tmp_path.glob("omni-request-*"))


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
