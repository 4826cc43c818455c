import json

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from omni_models.layers.decoder import DecoderLayer
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.tuner import search as tuner
from tests.helpers.media import smooth_frames


def test_psnr():
    video, other = (np.stack(smooth_frames(3, seed=seed)) for seed in (0, 1))
    assert tuner.psnr(video, other) == pytest.approx(peak_signal_noise_ratio(other, video), abs=1e-4)
    assert (tuner.psnr(video, video), tuner.ssim(video, video)) == (tuner.IDENTICAL, 1)


@pytest.fixture
def fair_clock(monkeypatch):
    """Time is the number of generation layers run, so the choice does not depend on the machine."""
    ticks = [0]

    def count(module, arguments, options, result):
        if isinstance(module, DecoderLayer) and "keep_kv" not in options:
            ticks.append(ticks[-1] + 1)

    monkeypatch.setattr(tuner, "perf_counter", lambda: ticks[-1])
    with torch.nn.modules.module.register_module_forward_hook(count, with_kwargs=True):
        yield


def tune(folder, output, *flags):
    small = ["--width", "32", "--height", "32", "--steps", "10"]
    return main(["tune-cache", "a $cube_$", "a $cone_$", "-m", str(folder), "-o", str(output), *small, *flags])


@pytest.mark.parametrize("flags", [[], ["--frames", "5", "--negative-prompt", "dull"]])
def test_the_files_are_written_and_generate_takes_the_settings(folder_of, tmp_path, fair_clock, capsys, flags):
    assert tune(folder_of("nano"), tmp_path, "--min-psnr", "33", *flags) == 0
    file = json.loads((tmp_path / "cache.json").read_text())
    assert min(file["measured"][part]["psnr"] for part in ("choosing", "checking")) >= 33
    assert file["measured"]["choosing"]["speedup"] > 1.05
    assert {"SeaCache", "cache-dit", "fewer"} <= {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    assert all(Image.open(tmp_path / name).width > 500 for name in ("plot.png", "sheet.png"))
    for cache, method in ((str(tmp_path / "cache.json"), file["method"]), ("seacache", "seacache")):
        output = tmp_path / f"{len(cache)}.png"
        flags = ["-m", str(folder_of("nano")), "--width", "32", "--height", "32", "--cache", cache]
        assert main(["generate", "a", *flags, "-o", str(output)]) == 0
        assert json.loads(Image.open(output).info["omni"])["cache"]["method"] == method
    assert tune(folder_of("nano"), tmp_path) == 1 and "exists" in capsys.readouterr().err


def test_with_no_winner_there_is_only_a_plot(folder_of, tmp_path, fair_clock):
    assert tune(folder_of("nano"), tmp_path, "--min-psnr", "99") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["plot.png"]


def test_a_choice_that_fails_on_the_other_prompts_gives_way_to_the_next(pipe, monkeypatch):
    fast, slow, poor = (tuner.Candidate("SeaCache", str(n), {"threshold": n}) for n in (1, 2, 3))
    scores = {"choose": {1: (3, 40), 2: (2, 40), 3: (9, 10)}, "check": {1: (3, 20), 2: (2, 35), 3: (9, 50)}}
    monkeypatch.setattr(tuner, "candidates", lambda *_: [poor, slow, fast])
    monkeypatch.setattr(
        tuner.Bench, "score", lambda bench, choice: tuner.Score(*scores[bench.prompts[0]][choice["threshold"]], 1, [])
    )
    arguments = {"height": 16, "width": 16, "num_inference_steps": 1}
    tuning = tuner.tune(pipe, ["choose", "check"], arguments, tuner.Floor(30, 0), print)
    assert tuning.winner is slow and [candidate for candidate, _ in tuning.checks] == [fast, slow]
