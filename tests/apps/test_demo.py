import threading
import time
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from omni_pipelines import Cosmos3ImagePipeline, DemoLimits, build_demo, read_metadata
from omni_pipelines.apps.demo.form import Form
from omni_pipelines.apps.demo.page import LAUNCH_OPTIONS
from omni_pipelines.apps.demo.preview import Previewer
from omni_pipelines.apps.demo.restoring import Restored
from omni_pipelines.apps.demo.studio import DemoBackend
from tests.helpers.checkpoints import assert_close, quiet
from tests.release.records import RECORDED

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


def test_eight_users_at_once_each_get_their_own_image(mini, address):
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
    settings = read_metadata(clip)["settings"]
    assert settings["prompt"] == str(first) and settings["image"] == "<not from a file>"
    client.close()


def test_the_api_needs_no_first_frame_and_takes_any_seed(address):
    client = Client(address, **CLIENT)
    video, *_ = client.predict(prompt="a", seed=2**62 + 1, num_frames=2, num_inference_steps=1, api_name="/video")
    client.close()
    settings = read_metadata(video)["settings"]
    assert settings["seed"] == 2**62 + 1 and "image" not in settings


def test_large_renders_queue_small_ones_pass_them_and_stop_reaches_only_its_own_visitor(mini):
    studio = DemoBackend(mini, DemoLimits(max_steps=5000, queue_size=2), "seacache")

    def visit(name, steps, size=256):
        given = {"prompt": "a", "num_inference_steps": steps, "num_images_per_prompt": 4, "width": size, "height": size}
        return studio.render(name, "image", studio.checked("image", given | {"width": size + 16}))

    visits = {name: visit(name, steps) for name, steps in {"ann": 5000, "bob": 5000, "cy": 2, "di": 2}.items()}
    assert [next(visits[name]).status for name in ("ann", "bob", "cy")][2] == "Waiting for 2 before you"
    with pytest.raises(ValueError, match="queue is full"):
        next(visits["di"])
    assert list(visit("ed", 2, size=32))[-1].stats.steps == 2
    studio.stop("bob", "image")
    with pytest.raises(InterruptedError):
        next(visits["bob"])
    assert not next(visits["ann"]).status.startswith("Waiting")
    visits["ann"].close()
    assert list(visits["cy"])[-1].stats.steps == 2 and "bob" not in mini.sessions.names


def test_small_renders_share_passes(mini):
    studio = DemoBackend(mini, DemoLimits(), "seacache")
    arguments = studio.checked("image", {"prompt": "a", "num_inference_steps": 60})
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda name: list(studio.render(name, "image", arguments))[-1], "abc"))
    assert all(output.stats.steps_shared for output in outputs)


def test_the_limits_and_the_first_values_suit_the_model_and_the_machine(mini, ours):
    small, published = DemoLimits.suited_to(mini), DemoLimits.suited_to(ours("nano"))
    assert (small.max_pixels, small.max_frames) == (192 * 192, 17)
    assert (published.max_pixels, published.max_frames) == (320 * 256, 33)
    first = DemoBackend(ours("nano"), published, "seacache").checked("video", {"prompt": "a", "negative_prompt": "b"})
    assert (first["width"], first["height"], first["num_frames"]) == (320, 192, 33)


def test_an_instruction_takes_its_own_size_and_guidance(ours):
    studio = DemoBackend(ours("nano"), DemoLimits(), "seacache")
    assert studio.instruction_size(480, 832) == (288, 512)
    assert (studio.edit_sampling(True), studio.edit_sampling(False)) == ((35, 6), (50, 4))


def restored(pipe, mode, record):
    form = Form(DemoBackend(pipe, DemoLimits(), "seacache"), mode)
    with gr.Blocks(analytics_enabled=False):
        form.add_prompt()
        form.add_settings()
    return Restored(form, record)


@pytest.mark.parametrize(
    ("changes", "settings", "named"),
    [
        ({}, {}, []),
        ({"cache": {"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 1}}}, {}, []),
        ({"dtype": "float16", "quantize": "int8"}, {}, ["dtype", "quantize"]),
        ({"attention_backend": "sage"}, {}, ["attention backend"]),
        ({"model_digest": "0" * 64}, {}, ["model"]),
        ({"adapters": [{"digest": "0" * 16, "weight": 1.0}]}, {}, ["adapters"]),
        ({"stopped_after": 1}, {}, ["an early stop"]),
        ({}, {"width": "wide", "guidance_interval": [900, 100]}, ["guidance_interval", "width"]),
    ],
)
def test_a_restore_names_exactly_what_would_differ(mini, tmp_path, changes, settings, named):
    record = read_metadata(mini("a", num_inference_steps=1).save(tmp_path / "a.png")[0]) | changes
    record["settings"] |= settings
    assert sorted(restored(mini, "image", record).differences) == named


@pytest.mark.parametrize("file", ["142e3a2/media/picture.png", "c9ac46f/media/image.png"])
def test_a_file_of_a_release_is_restored(mini, file):
    record = read_metadata(RECORDED / file)
    result = restored(mini, "image", record)
    assert result.differences == [] and result.values["seed"] == str(record["settings"]["seed"])


def test_a_preview_from_midway_looks_like_the_image(mini):
    guesses = []
    watch = {"callback_on_step_end_tensor_inputs": ["denoised"], "seed": 0, "num_inference_steps": 10}
    watch["callback_on_step_end"] = lambda pipe, step, timestep, tensors: guesses.append(tensors["denoised"])
    image = mini("a red cube on a black table", **watch).images[0]
    previewer = Previewer(mini.vae)
    previewer.due = 0
    assert abs(np.asarray(previewer(guesses[4])[0]).astype(int) - np.asarray(image)).mean() < 8
    assert_close(guesses[-1], mini("a red cube on a black table", output_type="latent", **watch).images)
