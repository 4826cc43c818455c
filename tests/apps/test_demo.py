import io
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import numpy as np
import psutil
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from playwright.sync_api import expect

from omni_pipelines import Cosmos3ImagePipeline, DemoLimits, build_demo, read_metadata
from omni_pipelines.apps.demo.page import LAUNCH_OPTIONS
from omni_pipelines.apps.demo.preview import Previewer
from omni_pipelines.apps.demo.studio import StoppedError, Studio
from tests.helpers.browser import chromium
from tests.helpers.checkpoints import assert_close, quiet
from tests.helpers.processes import omni

CLIENT = {"verbose": False, "analytics_enabled": False}


@pytest.fixture(scope="module")
def mini():
    return quiet(Cosmos3ImagePipeline.from_pretrained("mini"))


@pytest.fixture(scope="module")
def address(mini):
    with gr.Blocks(analytics_enabled=False) as own_app:
        build_demo(mini, limits=DemoLimits(max_steps=5000))
    _, url, _ = own_app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, **LAUNCH_OPTIONS)
    yield url
    own_app.close()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_same(image, other):
    assert abs(np.asarray(image).astype(int) - np.asarray(other)).max() <= 1


def test_in_chromium_type_generate_see_stop_and_leave(mini, address):
    passes = []
    hook = mini.transformer.register_forward_pre_hook(lambda *_: passes.append(1))
    with chromium() as browser:
        page, requested = browser.new_page(), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address)
        expect.set_options(timeout=60_000)
        expect(page.get_by_role("tabpanel")).to_have_count(1)
        tab = page.get_by_role("tabpanel").filter(visible=True)
        status, steps = tab.get_by_role("textbox", name="Seed and timings"), tab.get_by_role("spinbutton", name="Steps")
        picture = tab.locator("img[src*='seed-7.png']").first
        tab.get_by_label("Prompt", exact=False).first.fill("a green cone on the left")
        tab.get_by_role("spinbutton", name="Seed").fill("7")

        steps.fill("5000")
        tab.get_by_role("button", name="Generate").click()
        expect(status).to_have_value(re.compile(r"Step \d+ of 5000"))
        expect(tab.locator("img[src*='.jpeg']").first).to_be_visible()
        tab.get_by_role("button", name="Stop").click()
        expect(status).to_have_value("Stopped.")

        steps.fill("10")
        tab.get_by_role("button", name="Generate").click()
        expect(picture).to_be_visible()
        assert len(passes) < 5000 and status.input_value().startswith("Seed 7\n")
        shown = Image.open(io.BytesIO(page.request.get(picture.get_attribute("src")).body()))
        visitors = mini.sessions.names
        assert_same(shown, mini("a green cone on the left", seed=7, num_inference_steps=10).images[0])

        tab.get_by_role("spinbutton", name="Width").fill("70")
        tab.get_by_role("button", name="Generate").click()
        expect(page.get_by_text("width should be a multiple of 8")).to_be_visible()

        page.get_by_role("tab", name="Video").click()
        tab.get_by_role("button", name="A blue sphere moving left").click()
        expect(page.locator("#video-prompt textarea")).not_to_be_empty()
        tab.get_by_role("button", name="Generate").click()
        page.wait_for_function("document.querySelector('video')?.currentTime > 0.2", timeout=60_000)
        assert all(url.startswith((address, "data:", "blob:")) for url in requested)
        assert len(visitors) == 1
        page.close()
        until(lambda: visitors[0] not in mini.sessions.names)
    hook.remove()


def test_eight_users_at_once_each_get_their_own_picture(mini, address):
    prompts = [f"a {colour} {shape}" for colour in ("red", "blue", "green", "yellow") for shape in ("cube", "cone")]
    together = threading.Barrier(8)

    def visit(seed):
        client = Client(address, **CLIENT)
        together.wait()
        gallery, status = client.predict(
            prompt=prompts[seed], seed=seed, num_inference_steps=8, cached=seed % 2, api_name="/image"
        )
        client.close()
        return gallery[0]["image"], status

    with ThreadPoolExecutor(8) as pool:
        for seed, (path, status) in enumerate(pool.map(visit, range(8))):
            own = mini(prompts[seed], seed=seed, num_inference_steps=8, step_cache=seed % 2 == 1 and "seacache")
            assert_same(Image.open(path), own.images[0])
            assert f"{own.stats.passes_skipped} of 16" in status and ("cache" in read_metadata(path)) == seed % 2


def test_limits_uploads_and_text_that_looks_like_a_path(address, tmp_path):
    client = Client(address, **CLIENT)
    Image.new("RGB", (128, 128), "white").save(first := tmp_path / "first.png")
    for given, message in [({"prompt": " "}, "Type a prompt"), ({"width": 4096, "height": 4096}, "allows 1,114,112")]:
        with pytest.raises(AppError, match=message):
            client.predict(**{"prompt": "a"} | given, api_name="/image")
    short = {"num_frames": 2, "num_inference_steps": 2, "api_name": "/video"}
    with pytest.raises(AppError):
        client.predict(prompt="a", image=str(first), **short)
    clip, *_ = client.predict(prompt=str(first), image=handle_file(first), **short)
    settings = read_metadata(clip["value"])["settings"]
    assert settings["prompt"] == str(first) and settings["image"] == "<not from a file>"
    client.close()


def test_the_queue_is_bounded_and_stop_reaches_only_its_own_visitor(mini):
    studio = Studio(mini, DemoLimits(max_steps=5000, queue_size=2), "seacache")
    asked = {"ann": 5000, "bob": 5000, "cy": 2, "di": 2}
    visits = {
        name: studio.render(name, "image", {"prompt": "a", "num_inference_steps": steps}, cached=False)
        for name, steps in asked.items()
    }
    assert [next(visits[name]).status for name in ("ann", "bob", "cy")][2] == "Waiting for 2 before you"
    with pytest.raises(ValueError, match="queue is full"):
        next(visits["di"])
    studio.stop("bob")
    with pytest.raises(StoppedError):
        next(visits["bob"])
    assert not next(visits["ann"]).status.startswith("Waiting")
    visits["ann"].close()
    assert list(visits["cy"])[-1].stats.steps == 2 and "bob" not in mini.sessions.names


def test_the_command_listens_on_loopback_and_asks_for_the_password():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with omni("demo", "--port", port, "--auth", "ann:a:b") as process:
        server = psutil.Process(process.pid)
        until(lambda: any(c.status == "LISTEN" and c.laddr.port == port for c in server.net_connections()))
        assert {c.laddr.ip for c in server.net_connections()} == {"127.0.0.1"}
        with pytest.raises(ValueError, match="credentials"):
            Client(f"http://127.0.0.1:{port}", **CLIENT)
        client = Client(f"http://127.0.0.1:{port}", auth=("ann", "a:b"), **CLIENT)
        assert client.predict(prompt="a", seed=4, num_inference_steps=1, api_name="/image")[1].startswith("Seed 4")
        client.close()


def test_a_preview_from_midway_looks_like_the_picture(mini):
    guesses = []
    watch = {"callback_on_step_end_tensor_inputs": ["denoised"], "seed": 0, "num_inference_steps": 10}
    watch["callback_on_step_end"] = lambda pipe, step, timestep, tensors: guesses.append(tensors["denoised"])
    image = mini("a red cube on a black table", **watch).images[0]
    previewer = Previewer(mini.vae)
    previewer.due = 0
    assert abs(np.asarray(previewer(guesses[4])[0]).astype(int) - np.asarray(image)).mean() < 8
    assert_close(guesses[-1], mini("a red cube on a black table", output_type="latent", **watch).images)
