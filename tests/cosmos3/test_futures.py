"""`pipe.submit`."""

import threading
from concurrent.futures import CancelledError, Future, wait

import pytest
import torch

from omni_pipelines import Cosmos3VideoPipeline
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
        future, expected = pipe.submit("a cube", seed=0, **SMALL), pipe("a cube", seed=0, **SMALL)
    assert_close(future.result(60).images, expected.images, 1e-2)
    assert_differs(future.result().images, pipe("a cube", seed=0, **SMALL).images)
