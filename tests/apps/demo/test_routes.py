"""The API, called by gradio_client. The page is a part of someone's own Blocks here."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import gradio as gr
import pytest
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from PIL import Image

from omni_pipelines import DemoLimits, build_demo, read_metadata
from tests.helpers.demo import assert_same, client_of, launched
from tests.helpers.step_plans import fitted

SHORT_VIDEO = {"num_frames": 2, "num_inference_steps": 1, "api_name": "/video"}


@pytest.fixture(scope="module")
def address(mini):
    with gr.Blocks(analytics_enabled=False) as own_app:
        build_demo(mini, limits=DemoLimits())
    with launched(own_app) as url:
        yield url


@pytest.fixture(scope="module")
def client(address):
    with client_of(address) as opened:
        yield opened


def test_eight_users_at_once_each_get_their_own_image(mini, address):
    prompts = [f"a {colour} {shape}" for colour in ("red", "blue", "green", "yellow") for shape in ("cube", "cone")]
    quick = {"num_inference_steps": 8, "width": 64, "height": 64}
    together = threading.Barrier(8, timeout=120)

    def visit(seed):
        with client_of(address) as client:
            together.wait()
            gallery, status = client.predict(
                prompt=prompts[seed], seed=seed, cached=seed % 2, **quick, api_name="/image"
            )
        return gallery[0]["image"], status

    with ThreadPoolExecutor(8) as pool:
        for seed, (path, status) in enumerate(pool.map(visit, range(8))):
            alone = mini(prompts[seed], seed=seed, step_cache=seed % 2 == 1 and "seacache", **quick)
            assert_same(Image.open(path), alone.images[0])
            assert f"{alone.stats.passes_skipped} of 16" in status
            assert ("cache" in read_metadata(path)) == seed % 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt": " "}, "Type a prompt"),
        ({"width": 4096, "height": 4096}, "allows 1,114,112"),
        ({"width": 70}, "^Width should be a multiple of 8"),
    ],
)
def test_a_wrong_value_is_named_in_the_pages_words(client, given, message):
    with pytest.raises(AppError, match=message):
        client.predict(**{"prompt": "a"} | given, api_name="/image")


def test_a_limit_of_the_package_names_no_variable_or_path(client, monkeypatch, tmp_path):
    monkeypatch.setenv("OMNI_MAX_INPUT_PIXELS", "100")
    Image.new("RGB", (16, 16)).save(first := tmp_path / "first.png")
    with pytest.raises(AppError, match=r"^Image: that file has 256 [\w ,]+ the limit is 100\.$"):
        client.predict(prompt="a", image=handle_file(first), **SHORT_VIDEO)


def test_only_an_upload_is_read_as_a_file(client, tmp_path):
    Image.new("RGB", (128, 128), "white").save(first := tmp_path / "first.png")
    with pytest.raises(AppError):
        client.predict(prompt="a", image=str(first), **SHORT_VIDEO)
    video, *_ = client.predict(prompt=str(first), image=handle_file(first), **SHORT_VIDEO)
    settings = read_metadata(video)["settings"]
    assert (settings["prompt"], settings["image"]) == (str(first), "<not from a file>")


def test_a_video_needs_no_first_frame_and_takes_any_seed(client):
    video, *_ = client.predict(prompt="a", seed=2**62 + 1, **SHORT_VIDEO)
    settings = read_metadata(video)["settings"]
    assert settings["seed"] == 2**62 + 1
    assert "image" not in settings


def test_tuned_steps_are_a_default_that_given_steps_override(mini, tmp_path):
    tuned = {"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 3}}
    (file := tmp_path / "cache.json").write_text(json.dumps(tuned))
    with launched(build_demo(mini, step_cache=file)) as address, client_of(address) as client:
        for given, steps in [({}, 3), ({"num_inference_steps": 2}, 2)]:
            gallery, _ = client.predict(prompt="a", cached=True, **given, api_name="/image")
            assert read_metadata(gallery[0]["image"])["settings"]["num_inference_steps"] == steps


def test_a_step_plan_brings_its_own_guidance(mini):
    size = {"width": 64, "height": 64}
    with launched(build_demo(mini, step_cache=fitted(mini, **size))) as address, client_of(address) as client:
        gallery, _ = client.predict(prompt="a", cached=True, **size, api_name="/image")
        assert read_metadata(gallery[0]["image"])["settings"]["guidance_scale"] == 3


def test_a_damaged_upsampler_is_logged_and_its_folder_is_not_shown(mini, tmp_path, caplog):
    (tmp_path / "config.json").write_text("{")
    with launched(build_demo(mini, upsample=str(tmp_path))) as address, client_of(address) as client:
        with pytest.raises(AppError, match=r"^The server could not read or write a file[^/]+$"):
            client.predict(prompt="a", upsample=True, api_name="/image")
        assert str(tmp_path) in caplog.text
