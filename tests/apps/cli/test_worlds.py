"""The commands take their mode from a world model's checkpoint."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from omni_pipelines import Cosmos3WorldPipeline, Estimator, Loading, ServerLimits
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.serve import Serve
from tests.helpers.checkpoints import quiet
from tests.helpers.media import read_clip, smooth_frames, write_clip

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")
SMALL = ["--width", "32", "--height", "32", "--seed", "4"]


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    smooth_frames(1, 32, 32)[0].save("first.png")
    write_clip("depth.mp4", smooth_frames(5, 32, 32))
    Path("moves.json").write_text(json.dumps([[0.2] * 59] * 12))


@pytest.mark.parametrize(
    ("family", "flags", "arguments"),
    [
        ("bimanual", "--image first.png --actions moves.json", {"image": "first.png", "actions": "moves.json"}),
        ("bimanual", "--frames 5 --steps 2", {"num_frames": 5, "num_inference_steps": 2}),
        ("sim-transfer", "--control depth=depth.mp4", {"controls": {"depth": "depth.mp4"}}),
    ],
)
def test_generate_makes_the_librarys_rollout_and_makes_it_again(folder_of, family, flags, arguments):
    model = str(folder_of(family))
    assert main(["generate", "a room", "-m", model, *SMALL, *flags.split()]) == 0
    assert main(["generate", "--from", "output.mp4", "-m", model, "-o", "again.mp4"]) == 0
    sim = quiet(Cosmos3WorldPipeline.from_pretrained(model))
    sim("a room", height=32, width=32, seed=4, save_to="own.mp4", **arguments)
    assert np.array_equal(read_clip("output.mp4"), read_clip("own.mp4"))
    assert np.array_equal(read_clip("again.mp4"), read_clip("own.mp4"))


@pytest.mark.parametrize(
    ("family", "command", "message"),
    [
        ("bimanual", "generate a --guidance 3", "--guidance does not apply to world"),
        ("bimanual", "generate a -o a.png", ".mp4"),
        ("bimanual", "generate a --cache seacache", "no step cache"),
        ("bimanual", "generate a --control depth=depth.mp4 --width 32 --height 32", "takes --actions"),
        ("sim-transfer", "generate a", "needs --control"),
        ("bimanual", "demo --max-steps 3", "--max-steps does not go with a world model"),
        ("sim-transfer", "demo", "omni generate"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(folder_of, capsys, family, command, message):
    assert main([*command.split(), "-m", str(folder_of(family))]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("family", "window"), [("bimanual", 5), ("sim-transfer", 4)])
def test_info_estimates_a_world_of_any_length(folder_of, capsys, family, window):
    assert main(["info", str(folder_of(family))]) == 0
    said = capsys.readouterr().out
    assert f"world, 832x480, of any length with a window of {window} latent" in said and "omni train" not in said


def test_serve_allows_only_as_many_worlds_as_fit_in_memory(folder_of):
    estimator = Estimator.of(folder_of("bimanual"))
    usual = estimator.plan("world", {})
    free_bytes = 7 * estimator.footprint(usual.workload, Loading(estimator.dtype)).working // 2
    with mock.patch("omni_models.runtime.memory.free_bytes", return_value=free_bytes):
        limits = Serve(model=str(folder_of("bimanual")), device="cpu")._load().limits
    assert limits == ServerLimits(max_worlds=3, max_media_tokens=usual.tokens)


def test_the_demo_loads_a_published_kind_of_world_model(folder_of, monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    with mock.patch("gradio.Blocks.launch") as launch, mock.patch("gradio.Blocks.block_thread"):
        assert main(["demo", "-m", str(folder_of("bimanual")), "--max-worlds", "1"]) == 0 and launch.called
