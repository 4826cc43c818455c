"""A sweep's limits, its lists of lists, and how it stops."""

import threading

import numpy as np
import pytest
from PIL import Image

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3VideoPipeline
from omni_pipelines.cosmos3 import sweep as sweep_module
from tests.helpers.media import smooth_frames

QUICK = {"height": 32, "width": 32, "num_inference_steps": 1}


def test_all_cells_count_against_the_limits_of_a_call(ours, monkeypatch):
    videos = ours("nano", Cosmos3VideoPipeline)
    with pytest.raises(ValueError, match="OMNI_MAX_SAMPLES"):
        videos.sweep("a", seed=range(10**30))
    monkeypatch.setenv("OMNI_MAX_CALL_PIXELS", str(13 * 32 * 32))
    with pytest.raises(ValueError, match=r"The sweep has 14,336 pixels"):
        videos.sweep("a", negative_prompt="", num_frames=[5, 9], **QUICK)
    uneven = videos.sweep("a", negative_prompt="", num_frames=[1, 9], **QUICK)
    with pytest.raises(ValueError, match=r"The grid has 18,432 pixels"):
        uneven.grid()


@pytest.mark.parametrize("cancel", [None, threading.Event()])
def test_an_interrupt_stops_the_cells_that_still_run(ours, cancel):
    steps = []

    def interrupt_the_short_cell(pipe, *_):
        steps.append(None)
        if pipe.num_timesteps == 1:
            raise KeyboardInterrupt

    arguments = QUICK | {"num_inference_steps": [1, 900], "callback_on_step_end": interrupt_the_short_cell}
    with pytest.raises(KeyboardInterrupt):
        ours("nano").sweep("a", **arguments, cancel=cancel)
    assert len(steps) < 900 and not (cancel and cancel.is_set())


def test_the_users_event_still_cancels(ours):
    cancel = threading.Event()
    with pytest.raises(InterruptedError):
        ours("nano").sweep(["a", "b"], **QUICK, cancel=cancel, callback_on_step_end=lambda *_: cancel.set())


def test_action_sequences_are_an_axis_and_rows_are_not(ours):
    robot = ours("nano", Cosmos3ActionPipeline)
    fixed = {"image": smooth_frames(1, 32, 32)[0], "domain_name": "pusht", "num_inference_steps": 1, "seed": 0}
    sequences = np.random.default_rng(0).normal(size=(2, 4, 2))
    expected = np.int16(robot("a", actions=sequences[1], **fixed).frames[0])
    for form in (sequences, [sequences[0].tolist(), sequences[1]]):
        _, second = robot.sweep("a", actions=form, **fixed).frames
        assert np.abs(np.int16(second) - expected).max() <= 1
    assert robot.sweep(["a"], actions=sequences[1].tolist(), **fixed).axes == {"prompt": ["a"]}


def test_a_grids_labels_name_no_folder(ours, tmp_path, monkeypatch):
    Image.new("RGB", (32, 32)).save(tmp_path / "in.png")
    labels = []
    monkeypatch.setattr(sweep_module, "labelled_grid", lambda _, columns, rows: labels.extend(columns))
    ours("nano").sweep("a", image=[str(tmp_path / "in.png")], strength=1, **QUICK).grid()
    assert labels == ["image in.png"]
