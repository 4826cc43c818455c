from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch

from benchmarks.captions import caption
from tests.helpers.checkpoints import assert_close, seeded

SMALL = {"height": 48, "width": 32, "num_inference_steps": 4, "output_type": "pt"}
TINY = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}


def draw(pipe, prompt="a cube", **arguments):
    return pipe(prompt, **SMALL | arguments)


@pytest.mark.parametrize("family", ["nano", "edge", "distilled"])
def test_a_ragged_batch_equals_its_prompts_alone(ours, family):
    prompts, seeds = ["a", caption(4), "a green cone " * 9, "a"], [4, 3, 2, 1]
    negatives = [None] * 4 if family == "distilled" else ["", "dark " * 30, "blurry", ""]
    together = draw(ours(family), prompts, seed=seeds, negative_prompt=None if family == "distilled" else negatives)
    for image, prompt, negative, seed in zip(together.images, prompts, negatives, seeds, strict=True):
        assert_close(image, draw(ours(family), prompt, negative_prompt=negative, seed=seed).images[0], 1e-5)


def test_eight_threads_equal_serial_runs_and_one_stop_stops_one_call(pipe):
    def job(index, barrier=None):
        def on_step(view, step, timestep, tensors):
            if barrier and step == 0:
                barrier.wait(60)  # every call is now in its loop
            view._interrupt = index == 5

        changes = {"width": 16 * (1 + index % 3), "num_inference_steps": 3 + index, "guidance_scale": 1 + index % 4}
        return draw(pipe, "cube " * index, seed=index, callback_on_step_end=on_step, **changes)

    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(job, range(8), [Barrier(8)] * 8))
    assert [result.stats.steps for result in threaded] == [3, 4, 5, 6, 7, 1, 9, 10]
    for index, result in enumerate(threaded):
        assert_close(result.images, job(index).images, 1e-6)


def test_seeds(pipe):
    counted = draw(pipe, ["a", "b"], num_images_per_prompt=2, seed=np.int64(7))
    assert [(s["prompt"], s["seed"]) for s in counted.settings] == [("a", 7), ("a", 8), ("b", 9), ("b", 10)]
    from_generators = draw(pipe, ["a", "b"], num_images_per_prompt=2, generator=[seeded(n) for n in range(7, 11)])
    assert torch.equal(from_generators.images, counted.images) and from_generators.seeds == [None] * 4
    first, second = draw(pipe), draw(pipe)
    assert first.seeds != second.seeds
    assert torch.equal(draw(pipe, seed=first.seeds).images, first.images)


def test_given_latents_are_the_starting_noise_and_are_not_changed(pipe):
    noise = torch.randn(1, 6, 1, 3, 2, generator=seeded(2))
    assert torch.equal(draw(pipe, latents=noise).images, draw(pipe, seed=2).images)
    assert torch.equal(noise, torch.randn(1, 6, 1, 3, 2, generator=seeded(2)))


def test_output_types(pipe):
    results = {kind: draw(pipe, ["a", "b"], output_type=kind).images for kind in ("pil", "np", "pt", "latent")}
    assert [image.size for image in results.pop("pil")] == [(32, 48)] * 2
    assert [tuple(x.shape) for x in results.values()] == [(2, 48, 32, 3), (2, 3, 48, 32), (2, 6, 1, 3, 2)]
    assert type(draw(pipe, return_dict=False)) is tuple


def test_stats_count_shared_text_once_and_nothing_is_encoded(pipe):
    pipe.vae.encoder = None
    pipe.sessions.limit(max_bytes=0)
    one, three = (draw(pipe, num_images_per_prompt=count).stats for count in (1, 3))
    assert (one.passes_run, three.passes_run) == (8, 24)
    assert three.text_tokens_computed == one.text_tokens_computed > 0
    assert three.text_tokens_reused == 11 * one.text_tokens_computed
    assert set(one.seconds) == {"prepare", "denoise", "decode"}


def test_callbacks_can_replace_latents_and_end_guidance(pipe):
    def on_step(view, step, timestep, tensors):
        assert (view.num_timesteps, view.current_timestep, view.scheduler.step_index) == (4, timestep, step + 1)
        view._guidance_scale = 1
        return {"latents": torch.ones_like(tensors["latents"])} if step == 3 else tensors

    result = draw(pipe, callback_on_step_end=on_step, output_type="latent")
    assert result.images.eq(1).all() and result.stats.passes_run == 5


def test_a_failed_call_leaves_nothing_behind(pipe):
    expected = draw(pipe, seed=0).images
    with pytest.raises(ZeroDivisionError):
        draw(pipe, "another", callback_on_step_end=lambda *_: 1 / 0)
    with pytest.raises(FloatingPointError, match="NaN"):
        draw(pipe, callback_on_step_end=lambda *args: {"latents": args[3]["latents"] * torch.nan})
    with pytest.raises(AttributeError, match="callback_on_step_end"):
        pipe._interrupt = True
    assert torch.equal(draw(pipe, seed=0).images, expected)


def test_progress_bar(pipe, capsys):
    draw(pipe)
    assert capsys.readouterr().err == ""
    pipe.set_progress_bar_config(disable=False)
    draw(pipe)
    assert "4/4" in capsys.readouterr().err


def test_more_steps_than_distinct_timesteps(pipe):
    assert (
        draw(pipe, num_inference_steps=300, height=16, width=16, guidance_scale=1, recipe="diffusers").stats.steps
        == 300
    )


BAD = {
    "prompt": [None, [], 3, ["a", None], "half \ud83d", {"a": object()}],
    "negative_prompt": [[], ["a", "b"]],
    "height": [0, -64, 64.5, "64", 70, True],
    "num_inference_steps": [0, 4.5],
    "guidance_scale": [float("nan"), float("inf"), "6"],
    "guidance_interval": [(900, 400), (0.2, 0.8), 400],
    "flow_shift": [0, "karras"],
    "num_images_per_prompt": [0],
    "seed": [-1, 1.5, [1, 2], seeded()],
    "generator": [42, [seeded(), seeded()]],
    "latents": [torch.zeros(1, 6, 1, 8, 8), torch.zeros(6, 1, 3, 2), "noise"],
    "recipe": ["vllm"],
    "output_type": ["PIL"],
    "callback_on_step_end": [3],
    "callback_on_step_end_tensor_inputs": [["prompt_embeds"]],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in BAD.items() for value in values])
def test_bad_arguments_are_named_before_any_work(ours, name, value):
    with (
        ours("nano").transformer.register_forward_pre_hook(lambda *_: pytest.fail("work began")),
        pytest.raises(ValueError, match=f"`{name}`"),
    ):
        draw(ours("nano"), **{name: value})


@pytest.mark.parametrize(
    "change", [{"guidance_scale": 4}, {"num_inference_steps": 8}, {"negative_prompt": "blurry"}, {"flow_shift": 3}]
)
def test_a_distilled_checkpoint_refuses_what_it_would_ignore(ours, change):
    with pytest.raises(ValueError, match=f"distilled.*`{next(iter(change))}`"):
        draw(ours("distilled"), **change)


def test_whole_floats_and_sizes_by_tier(ours):
    pipe = ours("nano")
    assert pipe(**TINY | {"height": np.float64(32), "num_inference_steps": 2.0}).images.equal(pipe(**TINY).images)
    result = pipe("a", resolution="256p", aspect_ratio="9:16", num_inference_steps=1)
    assert result.images[0].size == (192, 320) and "resolution" not in result.settings[0]
    with pytest.raises(ValueError, match="not both"):
        pipe(**TINY, aspect_ratio="1:1")


def test_no_guidance_and_an_untrained_size_are_explained(ours):
    with pytest.warns(UserWarning, match="at 0 the prompt has no effect"):
        ours("nano")(**TINY, guidance_scale=0)
    with pytest.warns(UserWarning, match="other sizes than 128x128"):
        ours("mini")(**TINY)
