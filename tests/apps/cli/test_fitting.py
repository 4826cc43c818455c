"""The commands load with `device_map="auto"`, and plan before they download."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import configs
from omni_pipelines import DoesNotFitError, Estimator, read_metadata
from omni_pipelines.apps.batch.replica import Setup
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.demo import Demo
from omni_pipelines.apps.cli.fitting import fitted
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.cli.serve import Serve
from omni_pipelines.apps.cli.suggestions import Suggestions
from tests.cosmos3.test_memory import configs_only
from tests.helpers.checkpoints import edit_json

SMALL = {"width": 32, "height": 32}
FLAGS = ["--width", "32", "--height", "32", "--steps", "2", "--device", "cpu"]


def memory_range(model, sizes=SMALL):
    suggestions = Suggestions(Estimator.of(model), torch.device("cpu"), 0, [])
    return suggestions.memory_range(suggestions.plan("image", sizes).workload)


@pytest.fixture
def edge(tmp_path, monkeypatch):
    """The published configs, without weights, on a machine that has room."""
    monkeypatch.setattr("omni_models.runtime.memory.free_bytes", lambda _: 2**40)
    return str(configs_only(tmp_path, configs.EDGE))


def test_generate_streams_within_its_memory_and_gives_the_same_image(folder_of, capsys):
    model = str(folder_of("nano"))
    least, _ = memory_range(model)
    command = ["generate", "a cube", "-m", model, *FLAGS, "--seed", "0"]
    assert main([*command, "-o", "whole.png"]) == 0
    assert "keeping all weights in memory" in capsys.readouterr().err
    assert main([*command, "-o", "streamed.png", "--memory", str(least)]) == 0
    assert "streaming the text tower" in capsys.readouterr().err
    whole, streamed = (np.asarray(Image.open(f"{name}.png"), int) for name in ("whole", "streamed"))
    assert np.abs(whole - streamed).max() <= 1
    assert "dtype" not in read_metadata("streamed.png")


def test_bfloat16_is_taken_only_where_float32_cannot_fit_and_was_not_asked_for(edge):
    edit_json(Path(edge, "transformer/config.json"), dtype="float32")
    least, _ = memory_range(edge, {})

    def options(memory, **flags):
        return LoadingFlags(device="cpu", memory=str(memory), **flags).fitted_options(edge, [("image", {})])

    assert "torch_dtype" not in options(least)
    assert options(least - 1)["torch_dtype"] == torch.bfloat16
    with pytest.raises(DoesNotFitError, match="It fits with --dtype bfloat16"):
        options(least - 1, dtype="float32")


@pytest.mark.parametrize("words", ["generate a -m", "batch jobs.json -o out -m", "check", "tune-cache a b -m"])
def test_too_little_memory_is_refused_before_any_weights_are_needed(edge, words, capsys):
    Path("jobs.json").write_text(json.dumps([{"prompt": "a"}]))
    assert main([*words.split(), edge, "--memory", "1GiB"]) == 1
    assert "This needs at least" in capsys.readouterr().err


def test_the_demo_and_the_server_take_it_too():
    with pytest.raises(MemoryError, match="--max-pixels"):
        Demo(memory="1MiB")._load("mini")
    with pytest.raises(DoesNotFitError):
        Serve(memory="1MiB")._load()
    with pytest.raises(ValueError, match="--memory goes with Cosmos3"):
        Serve(model="mini-text", memory="1GiB")._load()


def test_the_plan_is_for_the_largest_call_wherever_it_stands(edge):
    small, large = ("image", SMALL), ("video", {})
    options = {"max_memory": {"cpu": 12 * 2**30}}
    assert not fitted(edge, [small], options, strict=False)["low_memory"]
    assert fitted(edge, [small, ("image", {"width": 33}), large, small], options, strict=False)["low_memory"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "a", "--memory", "12"], "--memory should be a size with a unit"),
        (["generate", "a", "--memory", ""], "--memory should be a size with a unit"),
        (["generate", "a", "--memory", "1GiB", "--shard-weights"], "--memory does not go with torchrun"),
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


def test_a_batchs_judge_and_workers_follow_its_device():
    def device(name):
        return Setup("mini", LoadingFlags().auto_options(name), None, metadata=True).device

    assert [device("cpu"), device("cuda:1"), device(None)] == ["cpu", "cuda:1", None]


def test_a_mac_gets_mps(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr("omni_models.runtime.memory.free_bytes", lambda _: 2**34)
    options = LoadingFlags().fitted_options("mini", [("image", {})])
    assert (options["device_map"], options["max_memory"]) == ("auto", {"mps": None})
