import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import ClassifierFreeGuidance, FlowMatchEulerDiscreteScheduler
from PIL import Image

from omni_pipelines import ArgumentError, Cosmos3VideoPipeline, read_metadata, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import assert_close
from tests.helpers.engine import lined_up
from tests.helpers.media import smooth_frames
from tests.helpers.step_plans import SCHEDULE, SIZE, fitted

LATENT = SIZE | {"output_type": "latent", "seed": 5}


@pytest.fixture(scope="module")
def plan(ours):
    return fitted(ours("nano"), **SIZE)


def test_only_a_real_step_cache_adds_to_the_memory_estimate(ours, plan):
    fewer_steps = {"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 2}}
    workloads = [ours("nano").plan("a", step_cache=cache).workload for cache in (plan, fewer_steps, "seacache")]
    assert [workload.has_step_cache for workload in workloads] == [False, False, True]


def test_a_call_equals_a_plain_loop_over_the_file(ours, plan):
    pipe = ours("nano")
    sample, samples, velocities, guidances = pipe.noise(5, **SIZE), [], [], []
    timesteps = []
    pipe("a", **LATENT, **SCHEDULE, callback_on_step_end=lambda _, step, timestep, __: timesteps.append(timestep))
    for jump in plan["plan"]["jumps"]:
        timestep = timesteps[jump["step"]]
        samples.insert(0, sample)
        velocities.insert(0, pipe.velocity(sample, timestep, "a cone"))
        if jump["guided"]:
            guidances.insert(0, 2 * (velocities[0] - pipe.velocity(sample, timestep, "", negative=True)))
        terms = samples[:2] + velocities[:3] + guidances[:3]
        sample = sum(weight * term for weight, term in zip(jump["weights"]["vision"], terms, strict=True))

    output = pipe("a cone", **LATENT, step_cache=plan)
    assert_close(output.images, sample)
    assert (output.stats.passes_run, output.stats.passes_skipped) == (7, 9)
    assert output.stats.steps == len(plan["plan"]["jumps"]) == pipe.plan("a", step_cache=plan).steps
    assert output.cache == plan and output.settings[0].items() >= SCHEDULE.items()


def test_it_shares_passes_with_other_calls(ours, plan):
    pipe = ours("nano")
    calls = [{"step_cache": plan}, {"step_cache": plan, "num_images_per_prompt": 2}, SCHEDULE]
    with ThreadPoolExecutor() as pool, lined_up(pipe, 3):
        futures = [pool.submit(pipe, "a", **LATENT, **call) for call in calls]
    for future, call in zip(futures, calls, strict=True):
        assert future.result().stats.steps_shared
        assert_close(future.result().images, pipe("a", **LATENT, **call).images)


def test_what_a_mask_keeps_ends_as_the_source(ours, plan):
    pipe, mask = ours("nano"), Image.new("L", (48, 32))
    mask.paste(255, (32, 0, 48, 32))
    (image,) = smooth_frames(1)
    edit = LATENT | {"image": image.resize((48, 32)), "mask_image": mask}
    planned, exact = pipe("a", **edit, step_cache=plan).images, pipe("a", **edit, **SCHEDULE).images
    assert_close(planned[..., :1], exact[..., :1])
    assert not torch.allclose(planned[..., -1], exact[..., -1], atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"num_inference_steps": 9},
        {"guidance_scale": 4},
        {"flow_shift": 5},
        {"guidance_interval": (400, 1000)},
        {"normalize_cfg": True},
        {"recipe": "diffusers"},
        {"sigmas": [1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]},
        {"guider": ClassifierFreeGuidance(3.0)},
        {"strength": 0.5, "image": smooth_frames(1)[0]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_call_that_contradicts_it_is_refused(ours, plan, change):
    ours("nano").plan("a", **SCHEDULE, normalize_cfg=False, step_cache=plan)
    with pytest.raises(ArgumentError, match="step plan") as caught:
        ours("nano").plan("a", **change, step_cache=plan)
    assert caught.value.argument == next(iter(change))


def test_another_mode_model_or_scheduler_is_refused(ours, pipe, plan):
    with pytest.raises(ArgumentError, match="for image, not for video"):
        ours("nano", Cosmos3VideoPipeline).plan("a", step_cache=plan)
    with pytest.raises(ArgumentError, match="these are others"):
        ours("mini").plan("a", step_cache=plan)
    with pytest.raises(ArgumentError, match="cannot change the guidance"):
        pipe("a", **LATENT, step_cache=plan, callback_on_step_end=lambda own, *_: setattr(own, "_guidance_scale", 1))
    pipe.scheduler = FlowMatchEulerDiscreteScheduler()
    with pytest.raises(ArgumentError, match="the scheduler is FlowMatch"):
        pipe.plan("a", step_cache=plan)


DAMAGE = {
    "should have 3 weights": lambda plan: plan["plan"]["jumps"][0].update(guided=True, weights={"vision": [1.0]}),
    "finite": lambda plan: plan["plan"]["jumps"][1]["weights"]["vision"].__setitem__(0, float("nan")),
    "rise from 0": lambda plan: plan["plan"]["jumps"].reverse(),
    "not a setting": lambda plan: plan["settings"].update(save_to="elsewhere.mp4"),
    "needs it": lambda plan: plan.pop("plan"),
    "other noise levels": lambda plan: plan["plan"]["jumps"][-1].update(step=99),
    "version": lambda plan: plan.update(omni_cache=3),
}


@pytest.mark.parametrize("fault", DAMAGE)
def test_a_damaged_file_is_refused(ours, plan, fault):
    DAMAGE[fault](damaged := copy.deepcopy(plan))
    with pytest.raises(ValueError, match=fault):
        ours("nano")("a", **LATENT, step_cache=damaged)


def test_the_command_a_replay_and_a_batch_give_the_same_image(folder_of, ours, plan, tmp_path):
    (file := tmp_path / "cache.json").write_text(json.dumps(plan))
    model = ["-m", str(folder_of("nano"))]
    flags = ["--width", "48", "--height", "32", "--seed", "5", "--cache", str(file)]
    assert main(["generate", "a", *model, *flags, "-o", str(tmp_path / "first.png")]) == 0
    assert main(["generate", "--from", str(tmp_path / "first.png"), *model, "-o", str(tmp_path / "again.png")]) == 0
    render_batch([{"prompt": "a", "seed": 5, "name": "job", **SIZE}], tmp_path, ours("nano"), step_cache=file)

    (expected,) = ours("nano")("a", **SIZE, seed=5, step_cache=file).images
    for name in ("first", "again", "job"):
        assert Image.open(tmp_path / f"{name}.png").tobytes() == expected.tobytes()
        assert read_metadata(tmp_path / f"{name}.png")["cache"] == plan
