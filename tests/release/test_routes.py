"""The requests that the manual shows for the server and the demo keep their answers. Add requests and change none."""

import base64
import io
import json
import time
from concurrent.futures import CancelledError
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from fastapi.testclient import TestClient
from gradio_client import Client, handle_file
from PIL import Image

from omni_pipelines import build_app, build_demo, read_metadata
from tests.release import jobs
from tests.release.records import RECORDED, assert_same_pixels

RELEASE = RECORDED / "c9ac46f"
IMAGE, VIDEO = ((RELEASE / "media" / name).read_bytes() for name in ("image.png", "video.mp4"))
QUICK = {"prompt": "a red cube", "num_inference_steps": 1}
SMALL = QUICK | {"size": "48x32"}


@pytest.fixture(scope="module")
def mini():
    with TestClient(build_app(jobs.load())) as client:
        yield client


@pytest.fixture(scope="module")
def nano(folder_of):
    with TestClient(build_app(jobs.load(model=folder_of("nano")))) as client:
        yield client


def accepted(reply):
    """The server ignores a field that it does not know, and says so in this header."""
    assert reply.status_code == 200, reply.text
    other_size = "This model is not made for other sizes than 128x128. Expect a poor result."  # Small ones are quicker.
    assert reply.headers.get("X-Omni-Warning") in (None, other_size)
    return reply


def finished(client, reply):
    path = f"/v1/videos/{accepted(reply).json()['id']}"
    deadline = time.monotonic() + 120
    while (job := client.get(path).json())["status"] != "completed":
        assert job["status"] != "failed" and time.monotonic() < deadline, job
        time.sleep(0.02)
    return job


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def is_mp4(reply):
    return accepted(reply).content[4:8] == b"ftyp"


def test_a_seed_keeps_its_image_over_http(mini):
    fields = jobs.IMAGES["diffusers"]
    (entry,) = accepted(mini.post("/v1/images/generations", json=fields)).json()["data"]
    assert entry["seed"] == fields["seed"]
    image = Image.open(io.BytesIO(base64.b64decode(entry["b64_json"])))
    assert_same_pixels(image, np.load(RELEASE / "pixels.npz")["diffusers"][0])


@pytest.mark.parametrize("nest", ["extra_params", "extra_args", "extra_body"])
@pytest.mark.parametrize("count", ["n", "num_outputs_per_prompt"])
def test_fields_may_be_nested(mini, nest, count):
    fields = SMALL | {count: 2, nest: {"seed": 5}, "step_cache": False, "guardrails": False, "lora": {}}
    entries = accepted(mini.post("/v1/images/generations", json=fields)).json()["data"]
    assert [entry["seed"] for entry in entries] == [5, 6]


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_an_edit_comes_as_a_file(mini, kind):
    fields = QUICK | {"response_format": "file", "output_format": kind}
    reply = accepted(mini.post("/v1/images/edits", data=fields, files={"image": IMAGE, "mask": IMAGE}))
    image = Image.open(io.BytesIO(reply.content))
    assert (image.format.lower(), image.size) == (kind, (48, 32))


@pytest.mark.parametrize(
    "fields",
    [
        {"input_reference": data_url(IMAGE), "num_frames": 5},
        {"image_reference": data_url(IMAGE), "seconds": 1, "fps": 5, "generate_sound": True, "sound_duration": 1},
        {"video_reference": data_url(VIDEO), "num_frames": 9},
        {"control_reference": data_url(VIDEO), "control_type": "depth", "num_video_frames_per_chunk": 5},
        {"control_path": data_url(VIDEO), "control_hint": "seg", "num_video_frames_per_chunk": 5},
        {name: {"control_path": data_url(VIDEO)} for name in ("edge", "blur", "depth", "seg", "wsm")}
        | {"num_video_frames_per_chunk": 5},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_video_comes_as_the_reply(nano, fields):
    assert is_mp4(nano.post("/v1/videos/sync", json=SMALL | fields))


def test_a_video_job_is_listed_downloaded_and_deleted(mini):
    reply = mini.post("/v1/videos", data=SMALL | {"num_frames": 3, "n": 2}, files={"input_reference": IMAGE})
    job = finished(mini, reply)
    path = f"/v1/videos/{job['id']}"
    assert job["progress"] == 100
    assert job["id"] in [listed["id"] for listed in mini.get("/v1/videos").json()["data"]]
    assert is_mp4(mini.get(f"{path}/content"))
    assert accepted(mini.get(f"{path}/content?index=1")).content != mini.get(f"{path}/content").content
    accepted(mini.delete(path))
    assert mini.get(path).status_code == 404


def test_a_job_predicts_or_follows_actions(nano):
    fields = QUICK | {"input_reference": data_url(IMAGE), "domain_name": "umi", "image_size": 256}
    policy = fields | {"action_mode": "policy", "action_chunk_size": 4}
    action = finished(nano, nano.post("/v1/videos", json=policy))["action"]
    assert np.shape(action["data"]) == (4, 10)
    forward = fields | {"action_mode": "forward_dynamics", "action": action["data"]}
    assert is_mp4(nano.post("/v1/videos/sync", json=forward))


def test_the_text_routes_answer(nano):
    chat = {"messages": [{"role": "user", "content": "Name a planet."}], "max_tokens": 2}
    (choice,) = accepted(nano.post("/v1/chat/completions", json=chat | {"logprobs": True})).json()["choices"]
    assert (choice["message"]["role"], len(choice["logprobs"]["content"])) == ("assistant", 2)
    assert nano.post("/v1/chat/completions", json=chat | {"stream": True}).text.endswith("data: [DONE]\n\n")

    schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"enum": [7]}}}
    (choice,) = accepted(nano.post("/v1/chat/completions", json=chat | {"response_format": schema})).json()["choices"]
    assert json.loads(choice["message"]["content"]) == 7

    (choice,) = accepted(nano.post("/v1/completions", json={"prompt": "a cube", "max_tokens": 2})).json()["choices"]
    assert isinstance(choice["text"], str)
    (entry,) = accepted(nano.post("/v1/embeddings", json={"input": "a cube"})).json()["data"]
    assert np.linalg.norm(entry["embedding"]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("path", ["/", "/v1/realtime/robot/openpi"])
def test_a_robot_gets_its_actions(nano, path):
    observation = {
        "prompt": "Pick up the cup",
        "observation/image": np.zeros((32, 48, 3), int).tolist(),
        "observation/joint_position": [0.0] * 7,
        "observation/gripper_position": [0.0],
    }
    # On leaving, the test client cancels the route before that has seen the socket close.
    with suppress(CancelledError), nano.websocket_connect(path) as socket:
        socket.receive_bytes()  # The server's metadata comes first.
        socket.send_bytes(msgpack.packb(observation))
        reply = msgpack.unpackb(socket.receive_bytes())
    actions = reply["action"] if path == "/" else reply
    assert actions[b"shape"] == [32, 8]


def test_the_status_routes_answer(mini):
    assert [model["id"] for model in accepted(mini.get("/v1/models")).json()["data"]] == ["mini"]
    assert "\nomni_" in accepted(mini.get("/metrics")).text
    accepted(mini.get("/health"))
    accepted(mini.get("/docs"))


def test_the_demo_answers_its_client(tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    page = build_demo(jobs.load())
    _, address, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    try:
        client = Client(address, verbose=False, analytics_enabled=False, download_files=tmp_path)
        gallery, _ = client.predict(prompt="a red cube on a white table", seed=7, api_name="/image")
        first = gallery[0]["image"]
        path, _, _ = client.predict(**QUICK, image=handle_file(first), num_frames=3, api_name="/video")
        client.close()
    finally:
        page.close()
    assert_same_pixels(Image.open(first), np.load(RELEASE / "pixels.npz")["defaults"][0])
    assert read_metadata(path)["pipeline"] == "video"
