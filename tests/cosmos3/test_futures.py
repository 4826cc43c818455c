"""`pipe.submit`."""

import threading
import time
from concurrent.futures import CancelledError, Future, wait
from unittest import mock

import pytest
import torch

from omni_pipelines import Cosmos3VideoPipeline
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.scheduler import MAX_SMALL_CALLS
from tests.helpers.checkpoints import assert_close, assert_differs
from tests.helpers.engine import lined_up

SMALL = {"height": 32, "width": 32, "num_inference_steps": 4, "output_type": "latent"}


def test_submitted_calls_share_forward_passes_and_equal_plain_calls(pipe):
    with lined_up(pipe, 3):
        futures = [pipe.submit("a cube", "dark", seed=seed, **SMALL) for seed in range(3)]
    for seed, future in enumerate(futures):
        assert isinstance(future, Future)
        assert_close(future.result(60).images, pipe("a cube", "dark", seed=seed, **SMALL).images, 1e-5)
        assert (future.result().stats.steps_shared, future.progress) == (4, 1)


def test_a_plan_can_be_submitted_to_its_own_kind_of_pipeline(pipe):
    plan = pipe.plan("a cube", seed=1, **SMALL)
    assert pipe.submit(plan).result(60).images.equal(pipe("a cube", seed=1, **SMALL).images)
    with pytest.raises(ValueError, match="has to come from a Cosmos3VideoPipeline"):
        Cosmos3VideoPipeline.from_pipe(pipe).submit(plan)


def test_a_plan_for_another_checkpoint_is_refused(pipe, ours):
    with pytest.raises(ValueError, match="another checkpoint"):
        pipe.submit(ours("edge").plan("a cube", **SMALL))


def test_a_wrong_argument_is_raised_at_once_and_a_later_error_by_the_result(pipe):
    with pytest.raises(TypeError, match="Did you mean `num_inference_steps`"):
        pipe.submit("a cube", steps=2)
    with pytest.raises(ZeroDivisionError):
        pipe.submit("a cube", **SMALL, callback_on_step_end=lambda *_: 1 / 0).result(60)


def test_a_running_call_shows_its_progress_and_stops_within_a_step(pipe):
    halfway, cancelled, estimates = threading.Event(), threading.Event(), []

    def pause_halfway(_, step, __, tensors):
        estimates.append(tensors["denoised"])
        if step == 1:
            halfway.set()
            cancelled.wait(60)

    callback = {"callback_on_step_end": pause_halfway, "callback_on_step_end_tensor_inputs": ["denoised"]}
    future = pipe.submit("a cube", **SMALL, **callback)
    assert halfway.wait(60)
    assert (future.running(), future.progress) == (True, 0.5)
    assert future.denoised().equal(estimates[-1])

    assert future.cancel() and future.cancelled()
    assert not wait([future], timeout=0).done  # Its work has not stopped yet.
    cancelled.set()
    assert wait([future], timeout=60).done and len(estimates) == 2
    with pytest.raises(CancelledError):
        future.result()


def test_calls_past_the_limit_wait_and_can_be_cancelled_before_they_start(pipe):
    with lined_up(pipe, MAX_SMALL_CALLS):
        *admitted, dropped, last = (pipe.submit("a cube", seed=n, **SMALL) for n in range(MAX_SMALL_CALLS + 2))
        assert not dropped.running() and not last.running()
        dropped.cancel()
        assert wait([dropped], timeout=0).done
    assert [future.result(60).seeds for future in (admitted[0], last)] == [[0], [MAX_SMALL_CALLS + 1]]
    assert not wait(admitted, timeout=60).not_done


def test_a_call_takes_the_autocast_state_of_the_thread_that_submits_it(pipe):
    with torch.autocast("cpu", torch.bfloat16):
        expected = pipe("a cube", seed=0, **SMALL)  # first, since a shared forward pass would round differently
        future = pipe.submit("a cube", seed=0, **SMALL)
    assert future.result(60).images.equal(expected.images)
    assert_differs(future.result().images, pipe("a cube", seed=0, **SMALL).images)


def test_the_callers_noise_cannot_change_under_a_waiting_call(pipe):
    noise = pipe.noise(1, height=32, width=32)
    with Engine.of(pipe.transformer).paused():
        future = pipe.submit("a cube", latents=noise, **SMALL)
        noise.zero_()
    assert future.result(60).images.equal(pipe("a cube", seed=1, **SMALL).images)
    with pytest.raises(ValueError, match="Submit a `seed`"):
        pipe.submit("a cube", generator=torch.Generator(), **SMALL)


def test_a_cancelled_futures_plan_can_be_submitted_again(pipe):
    with lined_up(pipe, 1):
        first = pipe.submit("a cube", seed=1, **SMALL)
    first.cancel()
    assert pipe.submit(first.plan).result(60).stats.steps == 4


def test_a_call_that_is_cancelled_while_its_step_is_queued_runs_no_forward_pass(pipe):
    engine, passes = Engine.of(pipe.transformer), []
    with pipe.transformer.register_forward_pre_hook(lambda *_: passes.append(1)):
        with engine.paused():
            future = pipe.submit("a cube", **SMALL)
            while not any(account.is_queued for account in engine.scheduler.accounts.copy().values()):
                time.sleep(0.001)
            future.cancel()
        assert wait([future], timeout=60).done and not passes


def test_a_callback_may_wait_for_a_call_that_it_submits(pipe):
    pipe.enable_pass_sharing(1)  # Both calls are then large, and there is one place for those.
    inner = []

    def wait_for_another(*_):
        inner.append(pipe.submit("b", **SMALL).result(60))

    outer = pipe.submit("a", **SMALL, callback_on_step_end=wait_for_another)
    assert outer.result(120).stats.steps == len(inner) == 4


def test_a_thread_that_cannot_start_fails_its_call_and_frees_its_place(pipe):
    pipe.enable_pass_sharing(1)
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        assert "new thread" in str(pipe.submit("a cube", **SMALL).exception(60))
    assert pipe.submit("a cube", **SMALL).result(60).stats.steps == 4


def test_calls_with_different_salts_each_prefill_their_text_in_a_shared_pass(pipe):
    prefills = []
    with pipe.transformer.embed_tokens.register_forward_hook(lambda *_: prefills.append(1)):
        with lined_up(pipe, 3):
            futures = [pipe.submit("a cube", guidance_scale=1, cache_salt=salt, **SMALL) for salt in "aab"]
        assert [future.result(60).stats.steps_shared for future in futures] == [4, 4, 4]
    assert len(prefills) == 2
