"""The safety checker sees prompts and frames, and below a guidance of 1 the negative prompt too."""

import sys
import types
import warnings
from importlib.machinery import ModuleSpec

import numpy as np
import pytest
import torch

from omni_pipelines import (
    CheckpointError,
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    UnsafeContentError,
)
from tests.helpers.checkpoints import assert_close, edit_json, load, quiet
from tests.helpers.media import smooth_frames
from tests.helpers.safety import Checker

pytestmark = pytest.mark.filterwarnings("ignore:A `guidance_scale` below 1")

FRAMES = smooth_frames(5, 32, 32)
SIZE = {"height": 32, "width": 32}
CALLS = {
    "image": (Cosmos3ImagePipeline, SIZE),
    "video": (Cosmos3VideoPipeline, SIZE | {"num_frames": 5}),
    "extend": (Cosmos3VideoPipeline, {"video": FRAMES, "extend_by": 4}),
    "transfer": (Cosmos3TransferPipeline, SIZE | {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5}),
    "action": (Cosmos3ActionPipeline, {"image": FRAMES[0], "domain_name": "pusht", "actions": np.zeros((4, 2))}),
    "diffusers": (Cosmos3OmniPipeline, SIZE | {"num_frames": 1}),
}
SMALL = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
PORTRAIT = {"height": 48, "width": 32, "num_inference_steps": 4, "output_type": "pt"}


class NoKnives:
    def __init__(self):
        self.seen = []

    def check_text_safety(self, prompt):
        self.seen.append(prompt)
        return "knife" not in prompt

    def check_video_safety(self, frames):
        return frames


def lower_guidance(pipe, *_):
    pipe._guidance_scale = 0.2


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize(
    "low", [{"guidance_scale": 0.9}, {"guidance_scale": 3, "callback_on_step_end": lower_guidance}]
)
def test_an_unsafe_negative_prompt_is_refused_in_every_mode(ours, mode, low):
    kind, arguments = CALLS[mode]
    guarded = kind.from_pipe(ours("nano"), safety_checker=NoKnives())
    with pytest.raises(UnsafeContentError, match=r"`negative_prompt`.*knife"):
        guarded("a spoon", "a knife", num_inference_steps=2, **arguments, **low)


@pytest.mark.parametrize(("scale", "seen"), [(1, []), (5, []), (-2, ["a fork"])])
def test_the_negative_prompt_is_checked_once_and_only_below_one(ours, scale, seen):
    guarded = Cosmos3ImagePipeline.from_pipe(ours("nano"), safety_checker=NoKnives())
    guarded("a spoon", "a fork", num_inference_steps=3, guidance_scale=scale, **SIZE)
    assert guarded.safety_checker.seen == ["a spoon", *seen]


class Guardrail(torch.nn.Module):
    """As cosmos_guardrail 0.3 does, it calls an empty prompt unsafe, and hands its boxes to NumPy."""

    def __init__(self):
        super().__init__()
        self.boxes = torch.nn.Parameter(torch.ones(4), requires_grad=False)

    def check_text_safety(self, prompt):
        return bool(prompt)

    def check_video_safety(self, frames):
        self.boxes.numpy()
        return frames


def test_the_guardrail_keeps_its_dtype_and_never_sees_an_empty_prompt(folder_of, ours):
    pipe = load(folder_of("nano"), safety_checker=Guardrail())
    assert pipe.to(torch.bfloat16) is pipe and pipe.vae.dtype == torch.bfloat16
    assert pipe.safety_checker.boxes.dtype == torch.float32
    empty = SMALL | {"prompt": ""}
    assert_close(pipe(**empty).images.float(), ours("nano")(**empty).images, 0.15)


def test_gated_guardrail_weights_fail_before_the_model_loads(folder, monkeypatch):
    def gated():
        raise OSError("401 Client Error")

    module = types.SimpleNamespace(CosmosSafetyChecker=gated, __spec__=ModuleSpec("cosmos_guardrail", None))
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", module)
    for weights in folder.rglob("*.safetensors"):
        weights.unlink()
    with pytest.raises(CheckpointError, match=r"gated.*401"):
        load(folder, enable_safety_checker=True)


def draw(pipe, prompt="a cube", **arguments):
    return pipe(prompt, **PORTRAIT | arguments)


def test_safety_checker_sees_prompts_and_frames_but_not_the_negative(pipe):
    guarded = Cosmos3ImagePipeline.from_pipe(pipe, safety_checker=Checker())
    checked, plain = (draw(p, negative_prompt="bleeding", seed=0, output_type="pil").images[0] for p in (guarded, pipe))
    assert np.array_equal(checked, np.array(plain) // 2)
    with pytest.raises(UnsafeContentError, match="bleeding"):
        draw(guarded, ["fine", "bleeding"])
    with pytest.raises(UnsafeContentError, match="result"):
        draw(Cosmos3ImagePipeline.from_pipe(pipe, safety_checker=Checker(lambda frames: None)))


def test_safety_checker_gets_the_prompt_as_it_was_typed(pipe):
    pipe.safety_checker, seen = Checker(), []
    pipe.safety_checker.check_text_safety = lambda prompt: not seen.append(prompt)
    draw(pipe, "a **bold** cube")
    assert seen == ["a **bold** cube"]


def test_from_pipe_keeps_a_checker_that_was_assigned_later(pipe):
    pipe.safety_checker = Checker()
    assert Cosmos3ImagePipeline.from_pipe(pipe).safety_checker is pipe.safety_checker


def test_a_missing_guardrail_is_one_warning(folder):
    edit_json(folder / "model_index.json", enable_safety_checker=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        Cosmos3ImagePipeline.from_pretrained(folder, safety_checker=None)
        assert not [w for w in caught if "guardrail" in str(w.message)]
        draw(quiet(Cosmos3ImagePipeline.from_pipe(Cosmos3ImagePipeline.from_pretrained(folder))))
    assert len([w for w in caught if "pip install cosmos_guardrail" in str(w.message)]) == 1
