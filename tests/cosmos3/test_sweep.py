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


def test_a_sweep_equals_its_calls_and_shares_passes(ours, tmp_path):
    pipe, fixed = ours("nano"), {"height": 48, "width": 80, "num_inference_steps": 20}
    sweep = pipe.sweep("a cube", seed=[1, 2], guidance_scale=[2, 4, 6], **fixed)
    assert [(own["seed"], own["guidance_scale"]) for own in sweep.settings] == [
        (s, g) for s in (1, 2) for g in (2, 4, 6)
    ]
    alone = pipe("a cube", seed=2, guidance_scale=4, **fixed).images[0]
    assert np.abs(np.int16(sweep.images[4]) - np.int16(alone)).max() <= 1
    assert any(output.stats.steps_shared for output in sweep.outputs)

    grid = Image.open(*sweep.save(tmp_path / "grid.png"))
    assert grid.crop((grid.width - 86, grid.height - 54, grid.width - 6, grid.height - 6)).tobytes() == (
        sweep.images[5].tobytes()
    )
    assert sweep._repr_html_().startswith("<img")


def test_a_sweep_without_a_seed_compares_on_one_and_fails_before_any_work(ours):
    pipe, fixed = ours("nano"), {"height": 32, "width": 32, "num_inference_steps": 1}
    assert len({own["seed"] for own in pipe.sweep(["a", "b"], **fixed).settings}) == 1
    with pytest.raises(ValueError, match="`flow_shift`"):
        pipe.sweep("a", flow_shift=[3, -1], callback_on_step_end=lambda *_: pytest.fail("It ran."), **fixed)
