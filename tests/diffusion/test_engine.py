"""Separate calls share passes, and each still gets the result that it would get alone."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from random import Random

import cache_dit
import pytest
import torch

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3TransferPipeline, Cosmos3VideoPipeline, SeaCacheConfig
from omni_pipelines.diffusion import segment_state
from omni_pipelines.diffusion.engine import Engine
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import assert_close, load
from tests.helpers.engine import lined_up
from tests.helpers.media import smooth_frames

SMALL = {"prompt": "a cube", "negative_prompt": "dark", "height": 32, "width": 32, "num_inference_steps": 4}
SMALL |= {"seed": 0, "output_type": "latent"}
FRAMES = smooth_frames(5, 32, 32)
SOAK_CALLS = int(os.environ.get("SOAK_CALLS", 200))


def at_once(pipe, calls):
    """Runs each call on a thread, and lets none take a step before all are in the engine. An error is returned."""
    with ThreadPoolExecutor(len(calls)) as pool, lined_up(pipe, len(calls)):
        futures = [pool.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def call_of(pipe, kind=Cosmos3ImagePipeline, context=nullcontext, **changes):
    sibling = kind.from_pipe(pipe)

    def call():
        with context():
            return sibling(**SMALL | changes)

    return call


@contextmanager
def rows_in_each_pass(pipe):
    rows = []
    with pipe.transformer.gen_layers[0].register_forward_pre_hook(lambda _, args: rows.append(len(args[2].rows.spans))):
        yield rows


def test_calls_share_passes_across_sizes_steps_prompts_and_pipelines(pipe):
    calls = [
        call_of(pipe),
        call_of(pipe, prompt=["a long prompt " * 9, "b"], width=64, num_inference_steps=6, seed=5),
        call_of(pipe, guidance_scale=1, num_inference_steps=2, recipe="diffusers"),
        call_of(pipe, Cosmos3VideoPipeline, num_frames=5, image=FRAMES[0], enable_sound=True),
        call_of(pipe, Cosmos3TransferPipeline, controls={"depth": FRAMES}, num_video_frames_per_chunk=5),
    ]
    with rows_in_each_pass(pipe) as rows:
        results = at_once(pipe, calls)
    assert rows == [12, 12, 11, 11, 4, 4]
    assert [result.stats.steps_shared for result in results] == [4, 4, 2, 4, 4]
    for result, call in zip(results, calls, strict=True):
        alone = call()
        assert_close(result[0], alone[0], 1e-5)
        assert (result.stats.passes_run, alone.stats.steps_shared) == (alone.stats.passes_run, 0)


def test_each_call_keeps_its_own_step_cache(pipe):
    caches = [None, SeaCacheConfig(0.5), SeaCacheConfig(9), cache_dit.DBCacheConfig(Fn_compute_blocks=1)]
    calls = [call_of(pipe, step_cache=cache, num_inference_steps=12, seed=seed) for seed, cache in enumerate(caches)]
    results = at_once(pipe, calls)
    assert [result.stats.steps_shared > 0 for result in results] == [True, True, True, False]
    for result, call in zip(results, calls, strict=True):
        alone = call()
        assert_close(result.images, alone.images, 1e-5)
        assert result.stats.passes_skipped == alone.stats.passes_skipped


def test_callbacks_stay_on_their_own_thread_and_an_interrupt_stops_one_call(pipe):
    def call(stop_at):
        own, seen = threading.get_ident(), []

        def on_step(_, step, *__):
            seen.append((threading.get_ident(), pipe.num_timesteps, pipe.guidance_scale))
            pipe._interrupt = step == stop_at

        result = pipe(
            **SMALL | {"num_inference_steps": 4 + stop_at}, guidance_scale=2 + stop_at, callback_on_step_end=on_step
        )
        assert seen == [(own, 4 + stop_at, 2 + stop_at)] * (stop_at + 1)
        return result.stats.steps, result.stats.steps_shared > 0

    assert at_once(pipe, [lambda: call(0), lambda: call(3), lambda: call(2)]) == [(1, True), (4, True), (3, True)]
    assert (pipe.num_timesteps, pipe.guidance_scale, pipe.interrupt) == (None, None, False)


def test_only_calls_that_compute_alike_share(pipe):
    pipe.load_lora_weights(random_adapter(0), "style")
    calls = [
        call_of(pipe),
        call_of(pipe, context=lambda: torch.autocast("cpu", torch.bfloat16)),
        call_of(pipe, context=torch.inference_mode),
        call_of(pipe, lora={}),
        call_of(pipe, lora={"style": 0.5}),
        call_of(pipe, lora={"style": 0.5}, seed=1),
    ]
    results = at_once(pipe, calls)
    assert [result.stats.steps_shared for result in results] == [0, 0, 0, 0, 4, 4]
    for result, call in zip(results, calls, strict=True):
        assert_close(result.images, call().images, 1e-5)


def test_sharing_can_be_limited_and_turned_off(pipe):
    calls = [call_of(pipe, seed=seed, num_inference_steps=1) for seed in range(3)]  # two rows of one token each
    for change, expected in [(lambda: pipe.enable_pass_sharing(4), [4, 2]), (pipe.disable_pass_sharing, [2, 2, 2])]:
        change()
        with rows_in_each_pass(pipe) as rows:
            results = at_once(pipe, calls)
        assert rows == expected
    assert all(torch.equal(result.images, call().images) for result, call in zip(results, calls, strict=True))
    for wrong in (0, 1.5, True, "many"):
        with pytest.raises(ValueError, match="`max_tokens`"):
            pipe.enable_pass_sharing(wrong)


def test_calls_that_fit_only_alone_all_succeed(pipe):
    def limited(_, args):
        if len(args[2].rows.spans) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    calls = [call_of(pipe, seed=1), call_of(pipe, seed=2), call_of(pipe, num_images_per_prompt=3)]
    with pipe.transformer.gen_layers[1].register_forward_pre_hook(limited):
        first, second, too_large = at_once(pipe, calls)
    assert isinstance(too_large, torch.OutOfMemoryError)
    assert torch.equal(first.images, calls[0]().images) and torch.equal(second.images, calls[1]().images)


def test_nan_a_failing_callback_and_ctrl_c_each_end_one_call(pipe):
    calls = [
        call_of(pipe, seed=None, latents=torch.full((1, 6, 1, 2, 2), torch.nan)),
        call_of(pipe, callback_on_step_end=lambda _, step, *__: {"ratio": 1 / (step - 1)}),
        call_of(pipe),
        call_of(pipe, seed=1),
        call_of(pipe, seed=2),
    ]
    with_nan, failing, *others = at_once(pipe, calls)
    assert (type(with_nan), type(failing)) == (FloatingPointError, ZeroDivisionError)
    for result, call in zip(others, calls[2:], strict=True):
        assert_close(result.images, call().images, 1e-5)

    layers_run = []

    def interrupt_the_second_pass(*_):
        layers_run.append(1)
        if len(layers_run) == 2:
            raise KeyboardInterrupt

    with pipe.transformer.gen_layers[1].register_forward_hook(interrupt_the_second_pass):
        results = at_once(pipe, calls[2:])
    survivors = [pair for pair in zip(results, others, strict=True) if not isinstance(pair[0], KeyboardInterrupt)]
    assert len(survivors) == 2
    for result, expected in survivors:
        assert_close(result.images, expected.images, 1e-5)


def test_one_op_embeds_and_solves_for_all_requests_whatever_their_steps(pipe, monkeypatch):
    batches, solve = [], segment_state.step_together
    monkeypatch.setattr(segment_state, "step_together", lambda steps: batches.append(len(steps)) or solve(steps))
    calls = [call_of(pipe, seed=seed, num_inference_steps=2 + seed) for seed in range(3)]
    embedded = []
    with pipe.transformer.proj_in.register_forward_pre_hook(lambda _, args: embedded.append(len(args[0]))):
        at_once(pipe, calls)
    assert (embedded, batches) == ([6, 6, 4, 2], [3, 3, 2, 1])


def test_real_ctrl_c_at_any_moment_ends_only_the_main_threads_call(pipe):
    long = SMALL | {"num_inference_steps": 12}
    expected, before = pipe(**long).images, signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for attempt in range(25):
            others = [pipe.submit(**long) for _ in range(2)]
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.002 * (1 + attempt))
                while True:
                    pipe(**long)
            for future in others:
                assert_close(future.result(60).images, expected, 1e-5)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert not Engine.of(pipe.transformer).scheduler.accounts


def test_a_callback_may_block_or_call_the_pipeline_without_holding_others_up(pipe):
    expected, inner = pipe(**SMALL).images, []

    def on_step(_, step, *__):
        inner.append(pipe(**SMALL).images)
        with ThreadPoolExecutor(1) as pool:
            inner.append(pool.submit(lambda: pipe(**SMALL).images).result(60))
        assert pipe.num_timesteps == 2

    pipe(**SMALL | {"num_inference_steps": 2}, callback_on_step_end=on_step)
    assert len(inner) == 4 and all(torch.equal(images, expected) for images in inner)


def test_mixed_calls_with_adapter_changes_and_interrupts_equal_their_solo_results(pipe, folder_of):
    """`SOAK_CALLS=1000` makes it longer."""
    weights = (0.0, 0.5, 1.0)
    jobs = [
        (Cosmos3ImagePipeline, {}),
        (Cosmos3ImagePipeline, {"prompt": "a cone and a cube " * 12, "width": 64, "num_inference_steps": 3}),
        (Cosmos3ImagePipeline, {"prompt": ["a", "b c"], "guidance_interval": (300, 900), "seed": 7}),
        (Cosmos3ImagePipeline, {"step_cache": "seacache", "num_inference_steps": 8}),
        (Cosmos3ImagePipeline, {"lora": {"style": 0.3, "other": 1.0}}),
        (Cosmos3ImagePipeline, {"lora": {}}),
        (Cosmos3VideoPipeline, {"num_frames": 5, "image": FRAMES[0], "enable_sound": True}),
        (Cosmos3TransferPipeline, {"controls": {"depth": FRAMES[:1]}}),
    ]

    def with_adapters(pipeline):
        pipeline.load_lora_weights(random_adapter(0), "style")
        pipeline.load_lora_weights(random_adapter(1), "other")
        pipeline.set_adapters("style", 1.0)
        return {kind: kind.from_pipe(pipeline) for kind, _ in jobs}

    def draw(pipelines, job, ending, **more):
        """Returns the result, and the weight of the pipeline's adapter at each step."""
        kind, arguments = jobs[job]
        seen, cancel = set(), threading.Event()

        def on_step(own, step, *_):
            seen.add(own.transformer.gen_layers[0].self_attn.q_proj.scaling["style"])
            own._interrupt = ending == "interrupt" and step == 1
            if ending == "ctrl-c" and step == 1:
                raise KeyboardInterrupt
            if ending == "cancel" and step == 1:
                cancel.set()

        pipeline = pipelines[kind]
        if ending == "submit":  # Without a callback, other threads take all of its steps.
            output = pipeline.submit(**SMALL | arguments | more).result()
            active = {adapter["name"]: adapter["weight"] for adapter in output.stats.changes.get("adapters", [])}
            return output, {1.0 if "lora" in arguments else active.get("style", 0.0)}
        return pipeline(**SMALL | arguments | more, callback_on_step_end=on_step, cancel=cancel), seen

    solo_pipe = load(folder_of("nano"))
    solo, shared, expected = with_adapters(solo_pipe), with_adapters(pipe), {}
    for weight in weights:
        solo_pipe.set_adapters("style", weight)
        for job in range(len(jobs)):
            expected |= {(job, ending, weight): draw(solo, job, ending)[0][0] for ending in ("whole", "interrupt")}

    errors = {"whole": None, "submit": None, "interrupt": None, "ctrl-c": KeyboardInterrupt, "cancel": InterruptedError}

    def check(number):
        random = Random(number)
        if random.random() < 0.1:
            pipe.set_adapters("style", random.choice(weights))
        elif random.random() < 0.02:
            pipe.to("cpu")
        job, ending = random.randrange(len(jobs)), random.choices([*errors], [3, 4, 1, 1, 1])[0]
        with pytest.raises(errors[ending]) if errors[ending] else nullcontext():
            result, (weight,) = draw(shared, job, ending, session=str(number % 5))
            assert_close(result[0], expected[job, "interrupt" if ending == "interrupt" else "whole", weight], 1e-5)
            return result.stats.steps_shared
        return 0

    with ThreadPoolExecutor(8) as pool:
        steps_shared = list(pool.map(check, range(SOAK_CALLS)))
    print(f"{sum(map(bool, steps_shared))} of {SOAK_CALLS} calls shared a pass")
    assert any(steps_shared)
