from pathlib import Path

from omni_pipelines.apps.cli import main
from tests.helpers.batches import indexed


def test_errors_name_flags_but_leave_columns_and_the_users_text_alone(capsys):
    Path("jobs.csv").write_text("prompt,image,steps\na,https://example.invalid/a.png,\nb,`allow_urls`.png,\nc,,0\n")
    assert main(["batch", "jobs.csv", "--dry-run"]) == 1
    url, missing, steps = capsys.readouterr().err.splitlines()
    assert url.endswith("with --allow-urls.")
    assert missing.endswith("'`allow_urls`.png'.")
    assert "`num_inference_steps`" in steps


def test_a_bad_default_names_its_flag(capsys):
    Path("jobs.txt").write_text("a cube")
    assert main(["batch", "jobs.txt", "--dry-run", "--steps", "0"]) == 1
    assert "line 1: `num_inference_steps` (or --steps) should be" in capsys.readouterr().err


def test_a_file_in_the_way_names_the_flag(capsys):
    Path("jobs.txt").write_text("a cube")
    Path("`prune`").mkdir()
    Path("`prune`/index.html").write_text("mine")
    assert main(["batch", "jobs.txt", "-o", "`prune`"]) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert last_line.startswith("omni: `prune`/index.html exists")
    assert last_line.endswith("with --overwrite.")


def test_mini_judge_curates_a_batch(capsys):
    Path("jobs.csv").write_text("name,prompt,kind\nright,a red cube,x\nwrong,a blue cone,x\n")
    command = ["batch", "jobs.csv", "-o", "out", "--steps", "4", "--judge", "mini-judge", "--min-score"]
    assert main([*command, "0.6", "--attempts", "3"]) == 0
    assert min(indexed(Path("out")).values()) >= 0.6
    assert main([*command, "2"]) == 0
    assert "kind=x  0 of 2" in capsys.readouterr().out
    assert main([*command, "0", "--judge-device", "gpu"]) == 1
    assert "omni: --judge-device gpu cannot be used here" in capsys.readouterr().err


def test_a_dry_run_checks_the_flags_for_judging(capsys):
    Path("jobs.txt").write_text("a cube")
    assert main(["batch", "jobs.txt", "--dry-run", "--min-score", "0.5"]) == 1
    assert capsys.readouterr().err == "omni: --min-score needs a --judge.\n"
