"""What a refused or failed request is told."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastapi.testclient import TestClient

from omni_pipelines import ServerLimits, build_app
from tests.helpers.media import smooth_frames
from tests.helpers.serving import data_url, png, serving

SMALL = {"size": "32x32", "num_inference_steps": 2}
SHORT_VIDEO = SMALL | {"prompt": "a cube", "num_frames": 5}
IMAGE = png(smooth_frames(1)[0])
TINY_IMAGE = data_url(png(smooth_frames(1, 16, 16)[0]))


@pytest.fixture(scope="module")
def client(ours):
    with serving(ours("mini"), limits=ServerLimits(max_body_bytes=2**20, max_input_pixels=1000)) as running:
        yield running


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
        ("images/edits", {"image": TINY_IMAGE, "mask": TINY_IMAGE, "n": 4}, "n"),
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
    for upload, named in ((IMAGE, "max_input_pixels"), (b"ffconcat version 1.0\nfile 0000\n", "playlist")):
        assert named in client.post("/v1/videos", data=SHORT_VIDEO, files={"input_reference": upload}).text
    assert client.get("/v1/videos?limit=x").json()["error"]["param"] == "limit"
    assert client.get("/nowhere").json()["error"]["code"] == "not_found"


def test_a_request_that_runs_out_of_memory_fails_alone(client, ours):
    def fail_if_wide(_, args):
        if any(branch.segments[0].latents.shape[-1] > 8 for branch in args[0]):
            raise torch.OutOfMemoryError

    with ours("mini").transformer.register_forward_pre_hook(fail_if_wide), ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda size: client.draw(size=size), ["32x32", "256x32", "48x32"]))
        job = client.finished(client.post("/v1/videos", json=SHORT_VIDEO | {"size": "256x32"}))
    assert [reply.status_code for reply in replies] == [200, 507, 200]
    assert replies[1].headers["X-Should-Retry"] == "false" and job["error"]["code"] == "out_of_memory"
    assert client.get(f"/v1/videos/{job['id']}/content").status_code == 422


@pytest.mark.parametrize(
    "field", ["image", "mask", "video", "last_image", "audio_reference", "action", "action_stats_path"]
)
@pytest.mark.parametrize("content", [b"[1, 2", png(smooth_frames(1, 16, 16)[0])[:60]], ids=["json", "png"])
def test_a_broken_upload_is_refused_without_its_path(ours, field, content):
    files = {"image": png(smooth_frames(1, 16, 16)[0])} if field != "video" else {}
    fields = {"prompt": "a cube", "steps": 1} | ({"domain_name": "av"} if field.startswith("action") else SMALL)
    path = "/v1/images/edits" if field == "mask" else "/v1/videos/sync"
    fields |= {"action": json.dumps([[0] * 9] * 4)} if field == "action_stats_path" else {}
    with TestClient(build_app(ours("nano"))) as client:
        reply = client.post(path, data=fields, files=files | {field: content})
    assert reply.status_code == 400 and "omni-request" not in reply.text, reply.text


def test_a_clients_text_is_not_taken_for_a_name_and_a_limit_names_no_variable(client):
    error = client.draw(size="32x32", recipe="`width`").json()["error"]
    assert error["param"] == "recipe" and "`width`" in error["message"]
    error = client.draw(prompt="a" * 100_001).json()["error"]
    assert error["param"] == "prompt" and "the limit is 100,000" in error["message"] and "OMNI_" not in error["message"]
