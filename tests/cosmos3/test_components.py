"""Replacing a pipeline's components, as diffusers' users do."""

import copy

import diffusers
import pytest
import torch

from tests.helpers.checkpoints import assert_close, assert_differs, load, quiet, seeded

SMALL = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [(diffusers.DDIMScheduler, "Use UniPC"), (diffusers.DPMSolverMultistepScheduler, "use_flow_sigmas=True")],
)
def test_a_scheduler_that_is_not_for_flow_matching(pipe, scheduler, message):
    pipe.scheduler = scheduler()
    with pytest.raises(ValueError, match=f"flow matching.*{message}"):
        pipe(**SMALL, flow_shift="scheduler")


def test_a_scheduler_that_takes_no_sigmas_gives_diffusers_result(pipe, stock):
    scheduler = diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    arguments = {"prompt": "a", "height": 32, "width": 32, "num_inference_steps": 4, "output_type": "latent"}
    peer = copy.copy(stock("nano"))
    vars(peer)["scheduler"] = scheduler  # Setting the attribute would change the shared pipeline's config.
    expected = peer(**arguments, num_frames=1, generator=seeded()).video
    assert_differs(pipe(**arguments, seed=0, recipe="diffusers").images, expected)
    pipe.scheduler = scheduler
    assert_close(pipe(**arguments, seed=0, recipe="diffusers").images, expected)


@pytest.mark.parametrize("part", ["vae", "transformer"])
def test_layerwise_casting_equals_weights_that_were_rounded(pipe, folder_of, part):
    rounded = load(folder_of("nano"))
    getattr(pipe, part).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for stored, weight in zip(getattr(pipe, part).parameters(), getattr(rounded, part).parameters(), strict=True):
        weight.copy_(stored)
    assert_close(pipe(**SMALL).images, rounded(**SMALL).images)


def test_a_pipeline_from_components_keeps_its_checkpoints_settings(ours):
    edge = ours("edge")
    twin = quiet(type(edge)(**edge.components, enable_safety_checker=False))
    assert twin(**SMALL, recipe="diffusers").images.equal(edge(**SMALL, recipe="diffusers").images)
    overridden = type(edge)(**edge.components, enable_safety_checker=False, default_use_system_prompt=True)
    assert overridden.config["default_use_system_prompt"]


@pytest.mark.parametrize("name", ["tokenizer", "unet"])
def test_a_component_that_would_never_run_is_refused(ours, name):
    with pytest.raises(AttributeError, match=f"would never use `{name}`"):
        setattr(ours("nano"), name, object())
