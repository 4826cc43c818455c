import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from benchmarks import configs
from omni_pipelines import Estimator, Loading, Workload
from omni_pipelines.apps.cli import main
from tests.cosmos3.test_checkpoint import cache_snapshot
from tests.cosmos3.test_memory import configs_only
from tests.helpers.checkpoints import WEIGHTS, load
from tests.helpers.convrot import write_convrot
from tests.helpers.media import smooth_frames, write_clip

README = Path(__file__).parents[3] / "README.md"


@pytest.fixture
def info(capsys):
    def run(*words):
        assert main(["info", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


def commands_in(said):
    return [shlex.split(line)[1:] for line in said.splitlines() if line.startswith("  omni ")]


def test_info(info):
    assert {"gated_silu: torch", "to_fp8: torch"} <= {line.strip() for line in info("--device", "cpu").splitlines()}


def test_nano_on_a_card_of_12_gib_from_its_configs_alone(tmp_path, info):
    said = info(configs_only(tmp_path, configs.NANO), "--memory", "12GiB")
    assert "computed for 12.0 GiB on cuda" in said and "download" not in said
    kinds = [("int8-dynamic" in command, command[-1]) for command in commands_in(said)]
    assert kinds == [(True, "image.png"), (False, "image.png"), (True, "video.mp4"), (False, "video.mp4")]
    assert all(float(peak) <= 12 for peak in re.findall(r"; about (\S+) GiB", said))
    assert 16 < float(re.search(r"omni train, 832x480: (\S+) GiB", said)[1]) <= 24


def test_a_size_that_does_not_fit_gives_way_to_a_smaller_one(tmp_path, info):
    said = info(configs_only(tmp_path, configs.NANO), "--memory", "7GiB", "--frames", 189)
    assert "This size does not fit" in said
    assert "--frames 189 --width 832 --height 480" in " ".join(commands_in(said)[-1])
    assert not commands_in(info(tmp_path, "--memory", "1GiB"))


def test_a_mac_is_not_told_to_multiply_in_8_bits(tmp_path, info):
    commands = commands_in(info(configs_only(tmp_path, configs.EDGE), "--memory", "8GiB", "--device", "mps"))
    assert len(commands) == 2 and not any("--quantize" in command for command in commands)


@pytest.mark.parametrize("family", ["nano", "bimanual", "sim-transfer"])
def test_the_commands_run_as_they_are_printed(folder_of, info, family):
    model = shutil.copytree(folder_of(family), "my model; $x")
    Path("actions.json").write_text(json.dumps([[0.0] * 59] * 8))
    write_clip("control.mp4", smooth_frames(5, 32, 32))
    frames = ["--frames", 1] if family == "nano" else []
    commands = commands_in(info(model, "--memory", "1GiB", "--device", "cpu", "--width", 32, "--height", 32, *frames))
    assert len(commands) == 2
    for command in commands:
        assert main([*command, "--steps", "2"]) == 0


def test_the_download_counts_only_the_weights_that_are_missing(folder, tmp_path, info, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cache_snapshot(tmp_path / "hub", "someone/whole", folder)
    assert "downloaded already" in info("someone/whole", "--memory", "8GiB")

    (folder / WEIGHTS).unlink()
    home = cache_snapshot(tmp_path / "hub", "someone/tiny", folder, also_listed=[WEIGHTS, "assets/example.mp4"])
    (listing,) = home.glob("trees/*")
    listing.write_text(listing.read_text().replace('"size": 1,', f'"size": {3 * 2**30},'))
    assert "The download is 3.0 GiB." in info("someone/tiny", "--memory", "8GiB")


def test_convrot_is_counted_as_it_is_stored(folder, info, capsys):
    pipe, estimator = load(write_convrot(folder, 4)), Estimator.of(folder)
    real = sum(weight.nbytes for part in (pipe.transformer, pipe.vae) for weight in part.parameters())
    assert estimator.footprint(Workload(32, 32), Loading(estimator.dtype)).weights == real
    assert "--quantize" not in info(folder, "--memory", "8GiB")
    assert main(["check", str(folder)]) == 1
    assert "is a ConvRot checkpoint" in capsys.readouterr().err


def test_each_row_of_the_readmes_table_fits_in_nine_tenths_of_its_card(tmp_path):
    rows = re.findall(r"^\| (\d+) GB \|.*`-m nvidia/Cosmos3-(\w+)(.*)`", README.read_text(), re.M)
    assert len(rows) >= 4
    for card, name, flags in rows:
        (tmp_path / card).mkdir()
        estimator = Estimator.of(configs_only(tmp_path / card, getattr(configs, name.upper())))
        sizes = {side: int(value) for side, value in re.findall(r"--(\w+) (\d+)", flags)}
        for mode, arguments in (("image", {}), ("video", sizes)):
            workload, budget = estimator.plan(mode, arguments).workload, int(0.9 * int(card) * 2**30)
            assert estimator.choose(workload, Loading(estimator.dtype), budget).peak <= budget
