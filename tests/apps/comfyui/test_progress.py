import pytest
import torch

from omni_pipelines.apps import previews
from tests.helpers.comfy import Interrupted

SMALL = {"prompt": "a cube", "num_inference_steps": 4, "height": 32, "width": 48}


def test_previews_follow_comfyuis_setting(comfy, nano, monkeypatch):
    monkeypatch.setattr(previews, "INTERVAL", 0)
    plain = comfy.run("Image", model=nano, **SMALL)
    assert comfy.updates == [(step, 4, None) for step in (1, 2, 3, 4)]
    comfy.args.preview_method = "auto"
    assert torch.equal(comfy.run("Image", model=nano, **SMALL), plain)
    kind, image, longest_side = comfy.updates[4][2]
    assert (kind, image.size, longest_side) == ("JPEG", (48, 32), 512)


def test_an_interrupt_stops_at_the_next_step_and_the_model_goes_on_working(comfy, nano):
    expected = comfy.run("Image", model=nano, **SMALL)
    comfy.on_update = lambda: setattr(comfy, "is_interrupted", True)
    with pytest.raises(Interrupted):
        comfy.run("Image", model=nano, **SMALL)
    assert len(comfy.updates) == 4 + 1

    comfy.on_update = lambda: None
    assert torch.equal(comfy.run("Image", model=nano, **SMALL), expected)


def test_an_interrupt_that_comes_from_inside_the_progress_bar(comfy, nano):
    def interrupt():
        raise Interrupted

    comfy.on_update = interrupt
    with pytest.raises(Interrupted):
        comfy.run("Image", model=nano, **SMALL)
    comfy.unload_all_models()  # It would wait for ever if the call still held the weights.


def test_upsampling_is_interrupted_too(comfy, nano):
    comfy.is_interrupted = True
    with pytest.raises(Interrupted):
        comfy.run("Upsample", model=nano, prompt="a cube")
