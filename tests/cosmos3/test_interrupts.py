"""Whatever stops a call, the message is clear, nothing is half-written and the next call is right."""

import os
import re
import signal
import threading
import time

import pytest
import torch

from omni_pipelines import (
    Cosmos3VideoPipeline,
    TextPipeline,
)
from tests.helpers.caps import memory_capped, on_linux
from tests.helpers.checkpoints import assert_close, quiet
from tests.helpers.interrupts import interrupt_everywhere
from tests.helpers.processes import omni, status_of

SMALL = {"negative_prompt": "dark", "height": 32, "width": 32, "num_inference_steps": 2, "seed": 0, "output_type": "pt"}
LONG = "a cone and a cube " * 12


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # when it lands in a closing generator
@pytest.mark.parametrize("files", [["omni_pipelines/", "omni_models/"], ["/kv/", "/text_store"]], ids=["any", "store"])
def test_ctrl_c_anywhere_in_an_image(pipe, ours, files):
    def draw(pipeline, number):
        return pipeline(f"{LONG}{number:05}", **SMALL, session=str(number % 2), step_cache="seacache").images

    def check(number):
        assert not pipe.sessions._store._cache or pipe.sessions._store._cache.in_use == 0  # no page stays locked
        assert_close(draw(pipe, number), draw(ours("nano"), number), 1e-5)

    pipe.sessions.limit(max_tokens=512)
    draw(pipe, 1)
    interrupt_everywhere(lambda number: draw(pipe, number), check, files, 30)


def test_ctrl_c_at_the_command_leaves_no_file(tmp_path):
    with omni("generate", "a cube", "--steps", 5000, "-o", "a.mp4", folder=tmp_path) as process:
        while not re.search(r"[1-9]/5000", process.said()) and process.is_alive():
            time.sleep(0.05)
        os.kill(process.pid, signal.SIGINT)
        assert (status_of(process), process.said().splitlines()[-1]) == (130, "omni: stopped")
    assert list(tmp_path.iterdir()) == []


@on_linux
@pytest.mark.filterwarnings("ignore:This checkpoint is not made")
def test_out_of_memory(pipe, ours):
    expected = pipe("a", **SMALL).images
    with memory_capped(2**27), pytest.raises(RuntimeError, match=r"Out of memory.*smaller size"):
        pipe("b", **SMALL | {"height": 4096, "width": 4096}, num_images_per_prompt=256)
    assert torch.equal(pipe("a", **SMALL).images, expected)


@pytest.mark.parametrize("phase", ["upsample", "denoise", "decode"])
def test_cancel_ends_a_call_in_any_phase_and_leaves_no_file(tmp_path, monkeypatch, phase):
    pipe, cancel, work = quiet(Cosmos3VideoPipeline.from_pretrained("mini")), threading.Event(), []
    llm = TextPipeline.from_pretrained("mini-text")
    monkeypatch.setattr("omni_models.vae.wan_memory.PIXELS_PER_PASS", 1)  # a chunk for each frame
    watched = {"upsample": llm.model, "denoise": pipe.transformer, "decode": pipe.vae.decoder.mid_block.attentions[0]}
    watched[phase].register_forward_hook(lambda *_: (work.append(phase), cancel.set())[1])
    with pytest.raises(InterruptedError):
        pipe("a red cube", upsample=llm, num_inference_steps=3, cancel=cancel, save_to=tmp_path / "a.mp4")
    assert work == [phase] and not list(tmp_path.iterdir())
    assert pipe("a red cube", upsample=llm, num_inference_steps=1).captions
