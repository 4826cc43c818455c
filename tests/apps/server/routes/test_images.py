"""Images and edits, through OpenAI's client and requests like those of NVIDIA's cookbook."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from omni_pipelines import build_app
from tests.helpers.media import smooth_frames
from tests.helpers.serving import data_url, picture_of, png, serving
from tests.helpers.step_plans import SIZE, fitted

pytestmark = pytest.mark.filterwarnings("ignore:.*(videos|Sora|negative_prompt.json|is not made for)")
FRAMES = smooth_frames(9)
CAPTION = json.dumps({"subjects": [{"description": "a cube"}]}, separators=(",", ":"))
BARE = {"use_resolution_template": False, "use_duration_template": False, "guardrails": False}
SMALL = {"size": "80x48", "num_inference_steps": 3}


def assert_same_image(served, expected):
    assert np.abs(np.int16(picture_of(served)) - np.int16(expected)).max() <= 1


def test_a_served_image_equals_the_pipelines(client, nano):
    extra = {"seed": 5, "num_inference_steps": 3}
    reply = client.openai.images.generate(prompt="a cube", size="80x48", n=2, quality="auto", extra_body=extra)
    expected = nano("a cube", width=80, height=48, num_images_per_prompt=2, **extra).images
    assert [picture_of(one.b64_json).tobytes() for one in reply.data] == [one.tobytes() for one in expected]


@pytest.mark.parametrize("nest", ["extra_args", "extra_params"])
def test_the_cookbooks_image_is_refused_only_for_its_wish_for_a_guardrail(client, nano, nest):
    fields = {"guidance_scale": 6.0, "flow_shift": 10.0, "seed": 0, "num_inference_steps": 2, "prompt": CAPTION}
    refused, reply = (
        client.draw(**fields, size="80x48", n=1, **{nest: {"use_resolution_template": False, "guardrails": wanted}})
        for wanted in (True, False)
    )
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "guardrails")
    expected = nano(**fields, width=80, height=48, add_resolution_template=False).images[0]
    assert_same_image(reply.json()["data"][0]["b64_json"], expected)


def test_other_formats_and_unknown_fields(client):
    reply = client.draw(**SMALL, output_format="jpeg", response_format="file", vae_use_slicing=True, **{"é\n": 1})
    assert Image.open(io.BytesIO(reply.content)).format == "JPEG"
    assert reply.headers["X-Omni-Warning"] == "These fields were ignored: %C3%A9%0A."


def test_a_client_is_told_of_a_size_that_the_model_was_not_trained_for(ours):
    with TestClient(build_app(ours("mini"))) as client:
        usual, small = (
            client.post("/v1/images/generations", json={"prompt": "a cube", "num_inference_steps": 1, "size": size})
            for size in ("128x128", "48x32")
        )
    assert "X-Omni-Warning" not in usual.headers
    assert "not made for other sizes than 128x128" in small.headers["X-Omni-Warning"]


def test_an_image_takes_the_pipelines_own_count_and_a_videos_flags(client):
    reply = client.draw(**SMALL, **BARE, num_images_per_prompt=2, step_cache=False)
    assert len(reply.json()["data"]) == 2 and "X-Omni-Warning" not in reply.headers


def test_openais_mask_is_transparent_and_comfyuis_white(client, nano):
    white = Image.new("L", (80, 48))
    white.paste(255, (40, 0, 80, 48))
    transparent = FRAMES[0].copy()
    transparent.putalpha(white.point(lambda value: 255 - value))
    white_paint = Image.new("RGB", (80, 48), "white")
    white_paint.putalpha(transparent.getchannel("A"))
    extra = {"seed": 1, "num_inference_steps": 2}
    expected = nano("a cube", image=FRAMES[0], mask_image=white, **extra).images[0]
    for mask in (white, transparent, white_paint):
        reply = client.openai.images.edit(image=[png(FRAMES[0])], mask=png(mask), prompt="a cube", extra_body=extra)
        assert_same_image(reply.data[0].b64_json, expected)


def test_an_edit_in_json_takes_urls_for_the_image_and_the_mask(client, nano):
    mask = Image.new("L", (80, 48))
    mask.paste(255, (0, 0, 80, 16))
    files = {"images": [{"image_url": data_url(png(FRAMES[1]))}], "mask": {"image_url": data_url(png(mask))}}
    reply = client.post("/v1/images/edits", json={"prompt": "a cone", "seed": 2, "steps": 2} | files)
    expected = nano("a cone", image=FRAMES[1], mask_image=mask, seed=2, num_inference_steps=2).images[0]
    assert_same_image(reply.json()["data"][0]["b64_json"], expected)


def test_short_names_the_query_and_fields_that_agree(client, nano):
    fields = {"prompt": "a cone", "size": "80x48", "width": 80, "aspect_ratio": "16:9", "steps": 2, "guidance": "2.5"}
    fields |= {"extra_body": {"extra_args": {"guidance_scale": 2.5}}, "n": 1, "num_outputs_per_prompt": "1"}
    reply = client.post("/v1/images/generations?seed=9&api-version=1", json=fields)
    expected = nano("a cone", width=80, height=48, num_inference_steps=2, guidance_scale=2.5, seed=9).images[0]
    assert_same_image(reply.json()["data"][0]["b64_json"], expected)
    assert "X-Omni-Warning" not in reply.headers


def test_a_trained_size_agrees_with_its_resolution(client):
    assert client.draw(size="320x192", resolution="256p", aspect_ratio="16:9", steps=1).json()["size"] == "320x192"


def test_callers_share_no_cached_prompt(client, nano):
    def bytes_kept_after(name, **fields):
        body = SMALL | {"prompt": "a cube that only one caller has asked for"} | fields
        assert client.post("/v1/images/generations", json=body, headers={"Authorization": f"Bearer {name}"}).ok
        return nano.sessions.nbytes

    nano.sessions.clear()
    first = bytes_kept_after("ann")
    assert [bytes_kept_after("ann"), bytes_kept_after("bob")] == [first, 2 * first]
    assert bytes_kept_after("bob", cache_salt="mine") == 3 * first


def test_requests_share_forward_passes_and_choose_their_adapters(client, nano):
    loras = [None, {"name": "style", "scale": 0.5}] * 4
    sizes = []
    hook = nano.transformer.register_forward_pre_hook(lambda _, args: sizes.append(sum(x.batch for x in args[0])))
    with ThreadPoolExecutor(8) as pool:
        slow = SMALL | {"num_inference_steps": 16}
        replies = list(pool.map(lambda n: client.draw(**slow, prompt=f"cube {n}", seed=n, lora=loras[n]), range(8)))
    hook.remove()
    assert max(sizes) > 2  # A request has two branches.
    for n, reply in enumerate(replies):
        expected = nano(
            f"cube {n}", seed=n, width=80, height=48, num_inference_steps=16, lora=loras[n] and {"style": 0.5}
        )
        assert_same_image(reply.json()["data"][0]["b64_json"], expected.images[0])
    assert client.openai.models.list().data[0].adapters == ["style"]


def test_a_step_plan_serves_the_requests_that_it_suits(pipe):
    pipe.enable_cache(fitted(pipe, **SIZE))
    with serving(pipe) as client:
        assert_same_image(
            client.draw(size="48x32").json()["data"][0]["b64_json"], pipe("a red cube", seed=0, **SIZE)[0][0]
        )
        refused = client.draw(**SMALL)
        assert refused.status_code == 400 and "step plan" in refused.text
        assert client.draw(**SMALL, step_cache=False).ok
