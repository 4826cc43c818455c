import json

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from omni_pipelines.apps.cli import main
from omni_pipelines.apps.tuner import bench, search
from omni_pipelines.apps.tuner.candidates import Candidate
from omni_pipelines.diffusion.engine import Engine
from tests.helpers.media import smooth_frames


def test_psnr():
    video, other = (np.stack(smooth_frames(3, seed=seed)) for seed in (0, 1))
    assert bench.psnr(video, other) == pytest.approx(peak_signal_noise_ratio(other, video), abs=1e-4)
    assert (bench.psnr(video, video), bench.ssim(video, video)) == (bench.IDENTICAL, 1)


def tune(folder, output, *flags, size=("--width", "32", "--height", "32")):
    prompts = ["a $cube_$", "a $cone_$", "a ball", "a can"]
    return main(["tune-cache", *prompts, "-m", str(folder), "-o", str(output), *size, "--steps", "10", *flags])


def test_all_methods_compete_and_generate_takes_the_winner(folder_of, tmp_path, capsys):
    assert tune(folder_of("nano"), tmp_path, "--min-psnr", "33") == 0
    file = json.loads((tmp_path / "cache.json").read_text())
    assert min(file["measured"][part]["psnr"] for part in ("choosing", "checking")) >= 33
    assert file["measured"]["checking"]["passes"] < 19
    tried = {line.partition(":")[0] for line in capsys.readouterr().out.splitlines()}
    assert {"SeaCache 0.25/2", "cache-dit 0.08", "fewer steps 5/3", "fewer steps 5/1", "step plan 7"} <= tried
    assert all(Image.open(tmp_path / name).width > 500 for name in ("plot.png", "sheet.png"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache.json", "plot.png", "sheet.png"]

    for cache, method in ((str(tmp_path / "cache.json"), file["method"]), ("seacache", "seacache")):
        output = tmp_path / f"{len(cache)}.png"
        flags = ["-m", str(folder_of("nano")), "--width", "32", "--height", "32", "--cache", cache]
        assert main(["generate", "a", *flags, "-o", str(output)]) == 0
        assert json.loads(Image.open(output).info["omni"])["cache"]["method"] == method
    assert tune(folder_of("nano"), tmp_path) == 1 and "exists" in capsys.readouterr().err


def test_a_plan_is_fitted_to_a_budget_for_a_video_with_audio(folder_of, tmp_path):
    video = ["--frames", "5", "--sound", "--negative-prompt", "dull", "--flow-shift", "4"]
    assert tune(folder_of("nano"), tmp_path, "--method", "plan", "--passes", "8", *video) == 0
    file = json.loads((tmp_path / "cache.json").read_text())
    assert (file["method"], file["settings"]["flow_shift"], file["measured"]["checking"]["passes"]) == ("plan", 4, 8)
    assert file["plan"]["jumps"][0]["weights"].keys() == {"vision", "audio"}


def test_fewer_steps_bring_their_shift(ours):
    fewer = {"omni_cache": 2, "method": "steps", "settings": {"num_inference_steps": 3, "flow_shift": 1.5}}
    plan = ours("nano").plan("a", step_cache=fewer)
    assert (plan.steps, plan.request.flow_shift, plan.cache) == (3, 1.5, fewer)
    assert ours("nano").plan("a", step_cache=fewer, flow_shift=2, sigmas=[1, 0.5]).steps == 2


def test_after_an_interrupt_no_finished_run_is_repeated(folder_of, tmp_path, monkeypatch):
    denoise, calls = Engine.denoise, []

    def counting(engine, state):
        calls.append(state)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        denoise(engine, state)

    monkeypatch.setattr(Engine, "denoise", counting)
    flags = ["--method", "plan", "--passes", "8"]
    stop_at = None
    assert tune(folder_of("nano"), tmp_path / "whole", *flags) == 0
    assert len(calls) == 2 * 5  # To fit and rank: exact, short and scored. To check: exact and scored.

    calls.clear()
    stop_at = 8
    assert tune(folder_of("nano"), tmp_path / "stopped", *flags) == 130
    assert tune(folder_of("nano"), tmp_path / "stopped", *flags) == 0
    assert len(calls) == 2 * 5 + 1
    whole, stopped = (json.loads((tmp_path / name / "cache.json").read_text()) for name in ("whole", "stopped"))
    assert whole["plan"] == stopped["plan"]


def test_with_no_winner_there_is_only_a_plot_and_a_lower_goal_reuses_the_runs(folder_of, tmp_path, monkeypatch):
    assert tune(folder_of("nano"), tmp_path, "--min-psnr", "99", "--method", "steps") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [".tuning", "plot.png"]

    benches, sample = [], bench.Bench._sample
    monkeypatch.setattr(bench.Bench, "_sample", lambda self, *run: benches.append(self.name) or sample(self, *run))
    assert tune(folder_of("nano"), tmp_path, "--min-psnr", "1", "--method", "steps") == 0
    assert benches == ["checking"] * 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache.json", "plot.png", "sheet.png"]


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        (["--passes", "8", "--min-psnr", "30"], "in place of"),
        (["--passes", "20"], "saves none"),
        (["--fps", "0"], "--fps"),
    ],
)
def test_a_goal_that_makes_no_sense_is_refused(folder_of, tmp_path, capsys, flags, fault):
    assert tune(folder_of("nano"), tmp_path, *flags) == 1 and fault in capsys.readouterr().err


def tune_with_scores(pipe, monkeypatch, goal, scores):
    """`scores` has each candidate's passes, and its PSNR on the prompts that rank and on those that check."""

    def score(self, candidate):
        passes, *psnrs = scores[candidate.method, candidate.label]
        psnr = psnrs[self.name == "checking"]
        return bench.Score(passes, 1, psnr, psnr, 1, [])

    monkeypatch.setattr(search, "_candidates", lambda *_: [Candidate(*name, {}) for name in scores])
    monkeypatch.setattr(bench.Bench, "score", score)
    arguments = {"height": 16, "width": 16, "num_inference_steps": 5}
    tuning = search.tune(pipe, ["choose", "check"], arguments, goal, [], {}, print)
    return [candidate.label for candidate, _ in tuning.checks], tuning.winner[0].label


def test_a_choice_that_fails_on_the_other_prompts_gives_way_to_the_next(pipe, monkeypatch):
    scores = {
        ("a", "poor"): (1, 10, 50),
        ("a", "slow"): (5, 40, 35),
        ("b", "fast"): (3, 40, 20),
        ("c", "last"): (6, 90, 90),
    }
    assert tune_with_scores(pipe, monkeypatch, search.Goal(30, 0), scores) == (["fast", "slow"], "slow")


def test_within_a_budget_the_other_prompts_decide_between_methods(pipe, monkeypatch):
    scores = {
        ("a", "overfitted"): (5, 90, 20),
        ("b", "sound"): (4, 40, 40),
        ("b", "poor"): (3, 30, 50),
        ("c", "dear"): (6, 99, 99),
    }
    assert tune_with_scores(pipe, monkeypatch, search.Goal(0, 0, 5), scores) == (["overfitted", "sound"], "sound")
