import threading

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3OmniPipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    StepPlanFitter,
)
from omni_pipelines.apps.comparison import relative_error
from omni_pipelines.cosmos3 import step_plan_fitter
from tests.helpers.media import smooth_frames
from tests.helpers.step_plans import PROMPTS, SCHEDULE, SIZE, fitted

FRAMES = smooth_frames(9)
ACTION = {"image": FRAMES[0], "domain_name": "umi", "chunk_size": 4}
CHUNKS = {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5, "control_guidance": 2.0}
CALLS = {
    "unguided": (Cosmos3ImagePipeline, SIZE | {"guidance_scale": 1.0}, ["images"]),
    "interval": (Cosmos3ImagePipeline, SIZE | {"guidance_interval": (700, 1000), "normalize_cfg": True}, ["images"]),
    "redrawn": (Cosmos3ImagePipeline, SIZE | {"image": FRAMES[0], "strength": 0.75}, ["images"]),
    "audio": (
        Cosmos3VideoPipeline,
        SIZE | {"num_frames": 5, "image": FRAMES[0], "enable_sound": True},
        ["frames", "audio"],
    ),
    "transfer": (Cosmos3TransferPipeline, SIZE | CHUNKS, ["frames"]),
    "policy": (Cosmos3ActionPipeline, ACTION, ["frames", "actions"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_of_half_the_passes_beats_half_the_steps_on_another_prompt(ours, name):
    kind, arguments, fields = CALLS[name]
    pipe = ours("nano", kind)
    call = (
        SCHEDULE | arguments | {"prompt": "a green sphere", "negative_prompt": "dull", "seed": 9, "output_type": "pt"}
    )
    exact, fewer = pipe(**call), pipe(**call | {"num_inference_steps": 4})
    chunks = pipe.plan(**call).chunks
    plan = fitted(pipe, fewer.stats.passes_run // chunks, **arguments, negative_prompt="dull")
    planned = pipe(**call, step_cache=plan)

    assert planned.stats.passes_run <= fewer.stats.passes_run
    assert planned.stats.passes_run + planned.stats.passes_skipped == exact.stats.passes_run
    for field in fields:
        errors = [
            relative_error(torch.as_tensor(one[field]), torch.as_tensor(exact[field])) for one in (planned, fewer)
        ]
        assert errors[0] < errors[1], field


def test_fitting_takes_one_exact_and_one_short_run_and_goes_on_from_its_store(pipe):
    rows, store = [], {}
    pipe.transformer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    StepPlanFitter(pipe, PROMPTS, store=store, **SCHEDULE, **SIZE).run_exact(0)
    fitter = StepPlanFitter(pipe, PROMPTS, store=store, **SCHEDULE, **SIZE)
    plan = fitter.fit(7)
    assert sum(rows) == 2 * (16 + 7)
    assert fitter.fit(7) == plan and fitter.fit(5) != plan
    assert sum(rows) == 2 * (16 + 7 + 5)
    assert plan == fitted(pipe, **SIZE)


@pytest.mark.parametrize("broken", ["fit_jump", "forward pass"])
def test_a_fault_in_the_short_run_reaches_the_caller_and_ends_every_thread(pipe, monkeypatch, broken):
    def fail(*_):
        raise MemoryError("full")

    fitter, threads = StepPlanFitter(pipe, PROMPTS, **SCHEDULE, **SIZE), threading.active_count()
    fitter.fit(4)
    if broken == "fit_jump":
        monkeypatch.setattr(step_plan_fitter, "fit_jump", fail)
    else:
        passes = iter(range(100))
        pipe.transformer.register_forward_pre_hook(lambda *_: fail() if next(passes) == 3 else None)
    with pytest.raises(MemoryError, match="full"):
        fitter.fit(7)
    assert threading.active_count() <= threads and not pipe.transformer.weights_lock.in_use


def test_what_cannot_be_planned_is_refused(pipe, ours):
    for arguments, fault in [
        ({"prompts": "a cube"}, "list"),
        ({"prompts": ["a"] * 257}, "OMNI_MAX_PLAN_PROMPTS"),
        ({"prompts": ["a"], "num_inference_steps": 129}, "OMNI_MAX_PLAN_STEPS"),
        ({"prompts": ["a"], "step_cache": "seacache"}, "`step_cache` does not go"),
        ({"prompts": ["a"], "judge": lambda images, prompts: [1.0]}, "`judge` does not go"),
    ]:
        with pytest.raises(ValueError, match=fault):
            StepPlanFitter(pipe, **arguments)
    with pytest.raises(ValueError, match="should be an image, video"):
        StepPlanFitter(Cosmos3OmniPipeline.from_pipe(pipe), ["a"])
    with pytest.raises(ValueError, match="at least 1"):
        StepPlanFitter(pipe, ["a"]).fit(0)
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    with pytest.raises(ValueError, match="adds noise"):
        StepPlanFitter(pipe, ["a"])
