"""Against a running ComfyUI that has the pack, on the CPU with `--preview-method auto`.

OMNI_TEST_COMFYUI_PORT=8188 pytest tests/apps/comfyui/test_live.py
"""

import io
import json
import os
import uuid

import av
import httpx
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from tests.helpers.browser import chromium
from tests.helpers.comfy import as_prompt, library_results, read_workflow

PORT = os.environ.get("OMNI_TEST_COMFYUI_PORT")
pytestmark = pytest.mark.skipif(not PORT, reason="OMNI_TEST_COMFYUI_PORT names no running ComfyUI.")
_PREVIEW_IMAGE = 1
_ENDS = ("execution_success", "execution_error", "execution_interrupted")


class Client:
    def __init__(self, http, socket, name):
        self.http, self.socket, self.name = http, socket, name
        self.previews, self.steps = [], []

    def run(self, prompt, on_step=lambda: None):
        """The kind of the last message, and each output node's files."""
        reply = self.http.post("/prompt", json={"prompt": prompt, "client_id": self.name})
        assert reply.is_success and not reply.json()["node_errors"], reply.text
        outputs = {}
        while True:
            message = self.socket.recv(timeout=300)
            if isinstance(message, bytes):
                if int.from_bytes(message[:4]) == _PREVIEW_IMAGE:
                    self.previews.append(Image.open(io.BytesIO(message[8:])))
                continue
            message = json.loads(message)
            kind, data = message["type"], message["data"]
            if kind == "progress":
                self.steps.append((data["value"], data["max"]))
                on_step()
            elif kind == "executed":
                outputs[data["node"]] = [self._file(saved) for saved in data["output"]["images"]]
            elif kind in _ENDS:
                assert kind != "execution_error", data
                return kind, outputs

    def _file(self, saved):
        return io.BytesIO(self.http.get("/view", params=saved).content)


@pytest.fixture
def client():
    name = uuid.uuid4().hex
    with (
        httpx.Client(base_url=f"http://127.0.0.1:{PORT}", trust_env=False, timeout=300) as http,
        connect(f"ws://127.0.0.1:{PORT}/ws?clientId={name}", proxy=None) as socket,
    ):
        yield Client(http, socket, name)


def saver(source):
    return {"class_type": "SaveImage", "inputs": {"images": [source, 0], "filename_prefix": uuid.uuid4().hex}}


def fresh_image(**inputs):
    """A graph that ComfyUI's cache cannot answer."""
    prompt = as_prompt(read_workflow("image"))
    prompt["3"]["inputs"] |= {"prompt": "a red cube", "seed": uuid.uuid4().int % 2**32, **inputs}
    return {"1": prompt["1"], "3": prompt["3"], "4": saver("3")}


@pytest.mark.parametrize("name", ["image", "video"])
def test_a_workflow_gives_the_librarys_pixels(client, name):
    expected = library_results(name)
    prompt = as_prompt(read_workflow(name)) | {f"save-{node}": saver(node) for node in expected}
    _, outputs = client.run(prompt)
    for node, images in expected.items():
        assert np.array_equal(np.stack([Image.open(file) for file in outputs[f"save-{node}"]]), np.stack(images))
    if name == "video":
        with av.open(outputs["6"][0]) as video:
            assert (len(list(video.decode(video=0))), video.streams.video[0].average_rate) == (16, 8)


def test_progress_previews_and_an_interrupt(client):
    def interrupt():
        if client.previews:
            client.http.post("/interrupt")

    assert client.run(fresh_image(num_inference_steps=500), interrupt) == ("execution_interrupted", {})
    assert client.steps[0] == (1, 500) and client.steps[-1][0] < 250
    assert client.run(fresh_image(num_inference_steps=2))[0] == "execution_success"


def test_the_same_image_after_comfyui_has_unloaded_the_model(client):
    prompt = fresh_image(num_inference_steps=2)
    _, before = client.run(prompt)
    client.http.post("/free", json={"unload_models": True})
    prompt["3"]["inputs"]["guidance_scale"] = 2  # mini's own, which only makes ComfyUI run the node again
    _, after = client.run(prompt)
    assert client.steps.count((2, 2)) == 2
    assert np.array_equal(Image.open(before["4"][0]), Image.open(after["4"][0]))


def test_the_front_end_makes_the_same_prompts_of_the_templates():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(300_000)
        page.goto(f"http://127.0.0.1:{PORT}")
        page.wait_for_function("window.app?.vueAppReady && !!window.LiteGraph?.registered_node_types.OmniCosmos3Image")
        for name in ("image", "video"):
            prompt = page.evaluate(
                """async name => {
                    const file = await fetch(`/api/workflow_templates/omni-cosmos3/cosmos3-${name}.json`);
                    await app.loadGraphData(await file.json());
                    return (await app.graphToPrompt()).output;
                }""",
                name,
            )
            for key, node in as_prompt(read_workflow(name)).items():
                assert prompt[key]["inputs"] == node["inputs"]
