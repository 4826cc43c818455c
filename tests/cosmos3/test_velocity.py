"""`pipe.velocity` and `pipe.schedule`, against the pipeline and diffusers' transformer."""

from unittest import mock

import diffusers
import pytest
import torch

from omni_models.cosmos3.prefill import TextTower
from omni_pipelines import (
    ArgumentError,
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3VideoPipeline,
    UnsafeContentError,
)
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.hand_packed import Item, token_ids, velocities
from tests.helpers.media import smooth_frames
from tests.helpers.safety import Checker

pytestmark = pytest.mark.filterwarnings("ignore:This checkpoint is not made for")
LATENTS = torch.randn(2, 6, 1, 2, 3, generator=seeded())


def euler_loop(pipe, latents, prompts, recipe, **options):
    timesteps, sigmas = pipe.schedule(4, recipe=recipe)
    for step, timestep in enumerate(timesteps):
        cond = pipe.velocity(latents, timestep, prompts, recipe=recipe, **options)
        uncond = pipe.velocity(latents, timestep, "blur", negative=True, recipe=recipe, **options)
        latents = latents + (sigmas[step + 1] - sigmas[step]) * (uncond + 5 * (cond - uncond))
    return latents


@pytest.mark.parametrize("recipe", ["nvidia", "diffusers"])
@pytest.mark.parametrize("family", ["nano", "edge"])
def test_an_euler_loop_equals_the_pipeline(ours, family, recipe):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    size, prompts = {"height": 48, "width": 80}, ["a cube", {"subject": "a cone"}]
    call = size | {"num_inference_steps": 4, "guidance_scale": 5, "seed": 1, "recipe": recipe, "output_type": "latent"}
    pipe = quiet(Cosmos3ImagePipeline.from_pipe(ours(family), scheduler=scheduler))
    assert_close(euler_loop(pipe, pipe.noise([1, 2], **size), prompts, recipe), pipe(prompts, "blur", **call).images)

    pipe, (image,) = Cosmos3VideoPipeline.from_pipe(pipe), smooth_frames(1)
    start = pipe.noise(1, **size, num_frames=9)
    start[:, :, :1] = pipe.encode(image)
    actual = euler_loop(pipe, start, "rain", recipe, fps=12, clean_frames=[0])
    assert_close(actual, pipe("rain", "blur", image=image, num_frames=9, fps=12, **call).frames)


def test_gradients_equal_diffusers_also_with_text_cached_in_inference_mode(pipe, stock):
    peer, options = stock("nano"), {"add_resolution_template": False, "use_system_prompt": False}
    with torch.inference_mode():
        pipe.velocity(LATENTS, 500, "a cube", **options)
    ours, theirs = LATENTS.clone().requires_grad_(), LATENTS.clone().requires_grad_()
    with mock.patch.object(TextTower, "prefill", side_effect=AssertionError("The text was cached.")):
        actual = pipe.velocity(ours, torch.tensor([700, 200]), "a cube", **options)

    ids = token_ids(peer.text_tokenizer, "a cube")
    samples = zip(theirs, (700, 200), strict=True)
    expected = torch.stack([velocities(peer.transformer, ids, [Item("vision", x, [0], [0])], t)[0] for x, t in samples])
    assert_close(actual.detach(), expected.detach())
    assert_close(*torch.autograd.grad(actual.square().sum() + expected.square().sum(), (ours, theirs)))
    assert not pipe.velocity(LATENTS, 500, "a cube").requires_grad


def test_a_text_tower_that_is_trained_gets_its_gradient_every_time(pipe):
    with torch.no_grad():
        pipe.velocity(LATENTS, 500, "a cube")
    weight = pipe.transformer.embed_tokens.weight.requires_grad_()
    first, second = (torch.autograd.grad(pipe.velocity(LATENTS, 500, "a cube").sum(), weight)[0] for _ in range(2))
    assert first.any()
    assert_close(second, first)


def test_adapters_for_one_prediction(pipe):
    plain = pipe.velocity(LATENTS, 500, "a")
    pipe.load_lora_weights(random_adapter(0), "style")
    with torch.no_grad():
        assert_differs(pipe.velocity(LATENTS, 500, "a"), plain)
        assert_close(pipe.velocity(LATENTS, 500, "a", lora={}), plain)


def test_a_prompt_is_checked_once(pipe):
    pipe.safety_checker = mock.Mock(wraps=Checker())
    for _ in range(2):
        pipe.velocity(LATENTS, 500, "a cube")
        with pytest.raises(UnsafeContentError):
            pipe.velocity(LATENTS, 500, "bleeding", negative=True)
    assert pipe.safety_checker.check_text_safety.call_count == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"latents": LATENTS[0]}, r"\[batch, 6, frames"),
        ({"latents": LATENTS.repeat(1, 1, 2, 1, 1)}, "Cosmos3VideoPipeline"),
        ({"timestep": 1001}, "between 0 and 1000"),
        ({"timestep": "500"}, "finite number"),
        ({"timestep": [1, 2, 3]}, "each of 2 samples"),
        ({"prompt": ["a", "b", "c"]}, "each of 2 samples"),
        ({"clean_frames": [0]}, "but not all"),
        ({"fps": 24}, "`fps` is not an argument"),
    ],
)
def test_bad_arguments(ours, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        ours("nano").velocity(**{"latents": LATENTS, "timestep": 500, "prompt": "a"} | arguments)


def test_other_modes_name_the_pipelines_to_use(ours):
    with pytest.raises(NotImplementedError, match="Cosmos3VideoPipeline"):
        ours("nano", Cosmos3ActionPipeline).velocity(LATENTS, 500, "a")
