"""The commands load with `device_map="auto"`, and plan before they download."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from omni_models.loading.files import BUILTIN
from omni_pipelines import Estimator, read_metadata
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.fitting import fitted
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.cli.suggestions import Suggestions
from tests.helpers.deep import write_deep

SMALL = {"width": 32, "height": 32}
FLAGS = ["--width", "32", "--height", "32", "--steps", "2", "--device", "cpu"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_deep(tmp_path_factory.mktemp("deep")))


def memory_range(model, mode="image", sizes=SMALL):
    suggestions = Suggestions(Estimator.of(model), torch.device("cpu"), 0, [])
    return suggestions.memory_range(suggestions.plan(mode, sizes).workload)


def test_generate_streams_within_its_memory_and_gives_the_same_image(model, capsys):
    least, _ = memory_range(model)
    command = ["generate", "a cube", "-m", model, *FLAGS, "--seed", "0"]
    assert main([*command, "-o", "whole.png"]) == 0
    assert "keeping all weights in memory" in capsys.readouterr().err
    assert main([*command, "-o", "streamed.png", "--memory", str(least)]) == 0
    assert "streaming the text tower" in capsys.readouterr().err
    whole, streamed = (np.asarray(Image.open(f"{name}.png"), int) for name in ("whole", "streamed"))
    assert np.abs(whole - streamed).max() <= 1
    assert "dtype" not in read_metadata("streamed.png")


def test_bfloat16_is_taken_only_where_float32_cannot_fit_and_was_not_asked_for(model, capsys):
    least, _ = memory_range(model)
    command = ["generate", "a", "-m", model, *FLAGS, "-o", "a.png", "--memory", str(int(0.95 * least))]
    assert main([*command, "--dtype", "float32"]) == 1
    assert "It fits with --dtype bfloat16" in capsys.readouterr().err
    assert main(command) == 0
    assert read_metadata("a.png")["dtype"] == "bfloat16" and "in bfloat16" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["generate", "batch", "demo", "serve", "check", "tune-cache"])
def test_each_command_refuses_too_little_memory_before_it_needs_weights(tmp_path, command, capsys):
    (tmp_path / "jobs.json").write_text(json.dumps([{"prompt": "a"}]))
    folder = shutil.copytree(BUILTIN / "mini", tmp_path / "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    words = {
        "generate": ["a", "-m"],
        "batch": ["jobs.json", "-o", "out", "-m"],
        "demo": ["--port", "0", "-m"],
        "serve": ["--port", "0", "-m"],
        "check": [],
        "tune-cache": ["--prompts", "a", "b", "-o", "tuned", "-m"],
    }
    assert main([command, *words[command], str(folder), "--memory", "1MiB"]) == 1
    assert "This needs at least" in capsys.readouterr().err


def test_the_plan_is_for_the_largest_call_wherever_it_stands(model):
    small, large = ("image", SMALL), ("image", {"width": 1024, "height": 1024})
    _, whole = memory_range(model, *large)
    options = {"max_memory": {"cpu": whole // 2}}
    assert not fitted(model, [small], options, strict=False)["low_memory"]
    assert fitted(model, [small, ("image", {"width": 33}), large, small], options, strict=False)["low_memory"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "a", "--memory", "12"], "--memory should be a size with a unit"),
        (["generate", "a", "--memory", ""], "--memory should be a size with a unit"),
        (["generate", "a", "--memory", "1GiB", "--shard-weights"], "--memory does not go with torchrun"),
        (["serve", "-m", "mini-text", "--port", "0", "--memory", "1GiB"], "--memory goes with Cosmos3"),
        (["info", "--memory", "1GiB"], "--memory goes with a MODEL"),
        (["info", "mini", "--memory", "1GiB", "--device", "gpu"], "--device should be"),
    ],
)
def test_a_memory_that_cannot_be_used_is_refused(words, message, capsys):
    assert main(words) == 1
    assert message in capsys.readouterr().err


def test_the_workers_of_a_cluster_choose_their_own_device():
    assert LoadingFlags().auto_options(None) == {"device_map": "auto"}
    assert LoadingFlags(memory="2GiB").auto_options("cuda")["max_memory"] == {"cuda": 2**31}
    with pytest.raises(ValueError, match="--memory needs --device"):
        LoadingFlags(memory="2GiB").auto_options(None)


def test_a_mac_gets_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("omni_models.runtime.memory.free_bytes", lambda _: 2**34)
    options = LoadingFlags().fitted_options("mini", [("image", {})])
    assert (options["device_map"], options["max_memory"]) == ("auto", {"mps": None})
