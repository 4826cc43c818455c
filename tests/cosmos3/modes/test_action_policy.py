"""Checkpoints that are robot policies."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from omni_pipelines import Cosmos3ActionPipeline
from omni_pipelines.apps.cli import main
from omni_pipelines.media.defaults_file import read_defaults
from tests.helpers.checkpoints import assert_close, load
from tests.helpers.media import smooth_frames

(VIEW,) = smooth_frames(1)
UMI = {"domain_name": "umi", "image": VIEW, "chunk_size": 4, "num_inference_steps": 2, "seed": 0}


@pytest.fixture
def robot(ours):
    return ours("nano", Cosmos3ActionPipeline)


def test_a_droid_policy_gets_its_own_defaults(folder, tmp_path):
    root = {"model": {"config": {"vlm_config": {"model_name": "nvidia/Cosmos3-Edge-Policy-DROID"}}}}
    (folder / "config.json").write_text(json.dumps(root | {"vision_config": {"model_type": "cosmos3_edge_vision"}}))
    pipe, seen = load(folder, Cosmos3ActionPipeline), []
    pipe.transformer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    result = pipe("Go", image=VIEW, state=[0] * 8, output_type="actions")
    picture, actions = seen[0][0].segments
    assert result.actions.shape == (1, 32, 8) and result.frames == [None] and "decode" not in result.stats.seconds
    assert picture.latents.shape[2:] == (9, 33, 40) and actions.latents.shape[2] == 33
    assert [len(branches) for branches in seen] == [2, 1, 1, 1]
    assert "The top row is from the wrist-mounted camera." in pipe.text_tokenizer.decode(seen[0][0].text_ids[0])

    pipe.save_pretrained(tmp_path / "saved")
    assert load(tmp_path / "saved", Cosmos3ActionPipeline).default_arguments()["chunk_size"] == 32
    assert pipe("Go", **UMI).actions.shape == (1, 4, 10)


@pytest.mark.parametrize(
    ("path", "interval"),
    [("Cosmos3-Nano-Policy-DROID", None), ("models--nvidia--Cosmos3-Edge-Policy-DROID/snapshots/abc", (960, 1001))],
)
def test_a_droid_policy_is_known_by_its_name(folder, tmp_path, path, interval):
    (folder / "config.json").write_text(json.dumps({"model": {"model_name": "nvidia/Cosmos3-Nano-Reasoner"}}))
    policy = read_defaults(folder, tmp_path / path).policy
    assert (policy["num_inference_steps"], policy["guidance_scale"], policy["fps"]) == (4, 3, 15)
    assert policy.get("guidance_interval") == interval
    assert read_defaults(folder, "nvidia/Cosmos3-Nano").policy is None


def test_an_export_states_its_policy_and_the_command_writes_actions_alone(folder, tmp_path):
    policy = {"action_chunk_size": 8, "conditioning_fps": 5, "domain_name": "pusht"}
    (folder / "checkpoint.json").write_text(json.dumps({"policy": policy}))
    VIEW.save(tmp_path / "view.png")
    flags = ["--image", str(tmp_path / "view.png"), "--state", "0.5", "-0.5", "--steps", "1"]
    assert main(["generate", "Go", "-m", str(folder), *flags, "-o", str(tmp_path / "out/plan.json")]) == 0
    (written,) = (tmp_path / "out").iterdir()
    assert np.shape(json.loads(written.read_text())) == (8, 2)


def test_three_cameras_make_one_image(robot):
    wrist, left, right = (Image.new("RGB", (64, 36), colour) for colour in ("red", "green", "blue"))
    joined = Image.new("RGB", (64, 54), "red")
    joined.paste(left.resize((32, 18)), (0, 36))
    joined.paste(right.resize((32, 18)), (32, 36))
    shared = UMI | {"output_type": "actions"}
    expected = robot("Go", **shared | {"image": joined, "view_point": "three_camera_view"}).actions
    assert_close(robot("Go", **shared | {"image": wrist, "left_image": left, "right_image": right}).actions, expected)


@pytest.mark.parametrize(
    ("method", "statistics"),
    [
        (None, {"q01": [1] * 10, "q99": [5] * 10}),
        ("minmax", {"global": {"min": [1] * 10, "max": [5] * 10}}),
        ("meanstd", {"mean": [3] * 10, "std": [2] * 10}),
        ("quantile_rot", {"global": {}, "global_raw": {"q01": [1] * 10, "q99": [5] * 10}}),
    ],
)
def test_statistics_apply_on_the_way_in_and_out(robot, tmp_path, method, statistics):
    (tmp_path / "stats.json").write_text(json.dumps(statistics))
    state, shared = torch.linspace(-1, 1, 10), UMI | {"output_type": "actions"}
    normalized = {"action_statistics": tmp_path / "stats.json", "action_normalization": method}
    actual = robot("Go", state=3 + 2 * state, **shared, **normalized).actions
    assert_close(actual, 3 + 2 * robot("Go", state=state, **shared).actions, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"state": [0] * 7}, "`state` has 7 values, but an action has 10"),
        ({"state": [0] * 10, "actions": torch.zeros(4, 10)}, "`state` goes with the `mode` policy"),
        ({"left_image": VIEW}, "`left_image` and `right_image` go together"),
        ({"action_statistics": {"mean": [0] * 10}}, "needs the lists q01 and q99"),
        ({"action_statistics": {"q01": [0], "q99": [1]}}, "should have 10 finite numbers"),
    ],
)
def test_bad_combinations_are_named(robot, arguments, named):
    with pytest.raises(ValueError, match=named):
        robot("Go", **UMI | arguments)
