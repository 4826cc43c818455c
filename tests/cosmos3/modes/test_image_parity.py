"""With `recipe="diffusers"` the image pipeline gives diffusers' numbers."""

import json

import diffusers
import numpy as np
import pytest
import torch

from benchmarks.captions import caption
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import diffusers_twin
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded

SETTINGS = {"prompt": "A red cube.", "negative_prompt": "blurry", "height": 48, "width": 80, "num_inference_steps": 6}


def both(ours, stock, **changes):
    arguments = SETTINGS | {"output_type": "latent"} | changes
    return ours(**arguments, seed=3, recipe="diffusers").images, stock(
        **arguments, num_frames=1, generator=seeded(3)
    ).video


@pytest.mark.parametrize("family", ["nano", "super", "edge", "mini"])
@pytest.mark.parametrize("output_type", ["latent", "pt"])
@pytest.mark.parametrize(("height", "width"), [(64, 64), (48, 80)])
def test_latents_and_pixels(ours, stock, family, output_type, height, width):
    assert_close(*both(ours(family), stock(family), height=height, width=width, output_type=output_type))


def test_mini_with_a_latent_that_needs_padding(ours, stock):
    assert_close(*both(ours("mini"), stock("mini"), height=40, width=72, output_type="pt"))


@pytest.mark.parametrize(
    "changes",
    [
        {"prompt": json.dumps(caption(20), indent=2)},
        {"prompt": "", "negative_prompt": None},
        {"prompt": "\n\n 赤い立方体 🟥..."},
        {"guidance_scale": 1.0},
        {"guidance_scale": 0.0},
        {"use_system_prompt": False, "add_resolution_template": False},
        {"num_inference_steps": 1, "height": 16, "width": 16},
        {"num_inference_steps": 35},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_arguments(ours, stock, changes):
    assert_close(*both(ours("nano"), stock("nano"), **changes))


@pytest.mark.parametrize("output_type", ["pil", "np"])
def test_other_output_types(ours, stock, output_type):
    (actual,), (expected,) = both(ours("nano"), stock("nano"), output_type=output_type)
    assert type(actual) is type(expected)
    np.testing.assert_allclose(
        np.array(actual, float), np.array(expected, float), atol=1 if output_type == "pil" else 1e-4
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda config: diffusers.UniPCMultistepScheduler.from_config(config, use_karras_sigmas=False, flow_shift=10.0),
        lambda config: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        lambda config: diffusers.DPMSolverMultistepScheduler.from_config(config, use_karras_sigmas=False),
    ],
)
def test_swapped_scheduler(pipe, stock, make):
    theirs = quiet(diffusers.Cosmos3OmniPipeline(**stock("nano").components, enable_safety_checker=False))
    pipe.scheduler, theirs.scheduler = make(pipe.scheduler.config), make(pipe.scheduler.config)
    assert_close(*both(pipe, theirs))


def test_distilled_sampler_matches_the_modular_pipeline_whatever_the_global_seed(ours, stock):
    arguments = {"prompt": "a cone", "height": 48, "width": 80, "output_type": "pt"}
    twin = diffusers_twin(ours("distilled"), stock("distilled").transformer)
    expected = twin(**arguments, num_frames=1, generator=seeded(5))
    for global_seed in (1, 2):
        torch.manual_seed(global_seed)
        result = ours("distilled")(**arguments, seed=5, recipe="diffusers")
        assert_close(result.images, expected)
    assert (result.stats.steps, result.stats.passes_run) == (4, 4)


def test_bfloat16_is_as_near_to_float32_as_diffusers_is(ours, folder_of):
    kinds = (Cosmos3ImagePipeline, diffusers.Cosmos3OmniPipeline)
    actual, theirs = both(*(quiet(kind.from_pretrained(folder_of("nano"), dtype=torch.bfloat16)) for kind in kinds))
    exact = ours("nano")(**SETTINGS, seed=3, recipe="diffusers", output_type="latent").images
    assert 0 < (actual - exact).norm() < 1.5 * (theirs - exact).norm()


def test_vae_tiling_is_obeyed(pipe, stock):
    untiled = pipe(**SETTINGS, seed=3, recipe="diffusers", output_type="pt").images
    pipe.vae.enable_tiling(32, 32, 16, 16)
    parts = stock("nano").components | {"vae": pipe.vae}
    actual, expected = both(
        pipe, quiet(diffusers.Cosmos3OmniPipeline(**parts, enable_safety_checker=False)), output_type="pt"
    )
    assert_close(actual, expected)
    assert_differs(actual, untiled)
