"""`make gpu`'s runner, with stages that only do as they are told, and one real stage on pretend CUDA."""

import json
import shutil
import sys
from importlib.util import find_spec

import pytest

from benchmarks.gpu import runner
from benchmarks.gpu.runner import run
from benchmarks.gpu.stages import STAGES

NOTE = "import sys, time; open(sys.argv[-1], 'a').write('{\"name\": \"early\"}\\n'); "


@pytest.fixture
def output(tmp_path):
    return tmp_path / "results/gpu.json"


@pytest.fixture
def script(monkeypatch):
    """Takes each stage's limit and code, and returns the list of stages as they are started."""

    def install(**stages):
        started = []

        def command(name, *, dry):
            started.append(name)
            return [sys.executable, "-c", NOTE + stages[name][1]]

        monkeypatch.setattr(runner, "LIMITS", {name: limit for name, (limit, _) in stages.items()})
        monkeypatch.setattr(runner, "_stage_command", command)
        return started

    return install


def stages_in(output):
    return json.loads(output.read_text())["stages"]


def test_every_stage_has_a_limit():
    assert [*STAGES, "step-plan"] == list(runner.LIMITS)


def test_a_stage_that_crashes_or_hangs_keeps_its_findings_and_the_rest_go_on(script, output):
    script(crash=(60, "sys.exit(3)"), hang=(3, "time.sleep(600)"), fine=(60, ""))
    assert run(output=output) == 1
    crash, hang, fine = stages_in(output).values()
    assert [stage["passed"] for stage in (crash, hang, fine)] == [False, False, True]
    assert crash["findings"][0] == hang["findings"][0] == {"name": "early"}
    assert "status 3" in crash["findings"][1]["error"]
    assert "stopped after 3 seconds" in hang["findings"][1]["error"]


def test_a_second_run_takes_what_did_not_fit_and_then_what_failed(script, output, capsys):
    started = script(broken=(30, "sys.exit(1)"), long=(100, ""), fine=(30, ""))
    run(output=output, minutes=1)
    assert "did not fit in 1 minutes: long" in capsys.readouterr().out
    run(output=output)
    run(("fine",), output=output)
    assert started == ["broken", "fine", "long", "broken", "fine"]
    assert set(stages_in(output)) == {"broken", "long", "fine"}


def test_a_step_plan_is_fitted_only_with_a_checkpoint(script, output):
    started = script(fine=(30, ""), **{"step-plan": (30, "assert sys.argv[1] == 'Nano'")})
    assert run(output=output) == 0 and started == ["fine"]
    assert run(output=output, checkpoint="Nano") == 0 and started == ["fine", "step-plan"]


@pytest.mark.parametrize("content", ["", "[]", '{"omni_gpu": 1, "dry": true, "stages": {}}'])
def test_another_file_is_not_overwritten(tmp_path, content):
    (path := tmp_path / "notes.json").write_text(content)
    with pytest.raises(SystemExit, match="not the result of an earlier run"):
        run(output=path)
    assert path.read_text() == content


def test_without_a_gpu_it_stops_at_once_and_says_why(output, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="cannot run the stages"):
        run(output=output)
    assert list(stages_in(output)) == ["machine"]
    assert "no NVIDIA GPU" in stages_in(output)["machine"]["findings"][0]["error"]


@pytest.mark.skipif(not (find_spec("triton") and shutil.which("g++")), reason="Pretend CUDA needs Triton and g++.")
def test_the_timing_stages_run_dry(output):
    assert (
        run(("kernel-timings", "clips", "text", "small-cards", "step-plan"), output=output, dry=True, checkpoint="mini")
        == 0
    )
    assert stages_in(output)["step-plan"]["findings"][-1]["quality"].startswith("3.0 passes")
    assert "streaming" in stages_in(output)["small-cards"]["findings"][1]["way"]
    clip = stages_in(output)["clips"]["findings"][1]
    assert clip["times faster"] > 0
    assert float(clip["relative L2"]) < 0.05
