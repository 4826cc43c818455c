import hashlib
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from omni_pipelines import load_jobs, read_metadata
from omni_pipelines.apps.batch.judge import JudgeSetup
from omni_pipelines.apps.batch.replica import Replica, Setup
from omni_pipelines.apps.batch.tasks import Task
from tests.helpers.batches import (
    A,
    B,
    C,
)


def tasks(*groups):
    return deque(Task(load_jobs(group)) for group in groups)


def test_a_replica_refuses_other_weights_than_the_manifests():
    with pytest.raises(OSError, match="differ between its machines"):
        Replica(Setup("mini", {}, None, True, weights_digest="0" * 64)).loaded_model()


def test_a_replica_refuses_another_judge_than_the_manifests():
    with pytest.raises(OSError, match="differs between its machines"):
        Replica(Setup("mini", {}, None, True, judge=JudgeSetup("mini-judge", None, None, "0" * 32)))


def test_an_input_that_travels_to_a_replica_keeps_its_name_and_digest(ours, tmp_path):
    photo = tmp_path / "photo.png"
    Image.new("RGB", (32, 32), "red").save(photo)
    jobs, data = load_jobs(A | {"image": photo, "strength": 1}), photo.read_bytes()
    photo.unlink()
    (outcome,) = Replica(Setup(ours("nano"), {}, None, True)).run(Task(jobs), {str(photo): data})
    photo.write_bytes(outcome.files["a.png"])
    record = read_metadata(photo)
    assert record["settings"]["image"] == "photo.png"
    assert record["input_digests"] == {"image": hashlib.sha256(data).hexdigest()}


def test_a_group_renders_alone_whoever_asks_for_the_next(pipe):
    """Two groups in one forward pass would round otherwise than each does when a batch is resumed."""
    replica, branches = Replica(Setup(pipe, {}, None, True)), []
    groups = [load_jobs(job | {"steps": 20}) for job in (A, B, C)]
    pipe.transformer.register_forward_pre_hook(lambda _, arguments: branches.append(len(arguments[0])))
    with ThreadPoolExecutor(3) as pool:
        assert all(outcome.files for (outcome,) in pool.map(lambda group: replica.run(Task(group), {}), groups))
    assert len(branches) == 3 * 20


def test_leaving_early_stops_the_group_that_renders(pipe):
    outcomes = Replica(Setup(pipe, {}, None, True)).run_all(tasks(A, B | {"steps": 1000}))
    forward_passes = []
    pipe.transformer.register_forward_pre_hook(lambda *_: forward_passes.append(1))
    next(filter(None, outcomes))
    outcomes.close()
    assert not pipe.transformer.weights_lock.in_use
    assert len(forward_passes) < 1000


def test_a_call_that_ran_out_of_memory_lets_go_of_its_tensors_before_the_next(pipe):
    held, was_alive = [], []

    def run_out_once(*_):
        if held:
            was_alive.append(held[0]() is not None)
            return
        activations = torch.zeros(1)
        held.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    pipe.transformer.register_forward_pre_hook(run_out_once)
    groups = Replica(Setup(pipe, {}, None, True)).run_all(tasks([A, B]))
    assert [outcome.error for outcomes in groups for outcome in outcomes] == [None, None]
    assert was_alive == [False, False]
