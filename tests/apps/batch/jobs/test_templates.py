"""Templates and grids."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from omni_pipelines import JobFileError, load_jobs
from omni_pipelines.apps.cli import main
from tests.helpers.batches import (
    GRID,
)
from tests.helpers.caps import memory_capped, on_linux


def test_a_grid_is_multiplied_out_into_its_templates():
    jobs = load_jobs(GRID)
    assert [job.name for job in jobs[:3]] == ["cube/red-001.png", "cube/red-002.png", "cube/blue-001.png"]
    assert len(jobs) == 12 and jobs[-1].labels == {"shape": "cone", "colour": "green"}
    assert jobs[-1].arguments["prompt"] == "a green cone"
    assert load_jobs([job.as_row() for job in jobs]) == jobs


def test_braces_are_text_unless_a_template_is_asked_for():
    row = {"colour": 'dark "red"', "prompt": '{"subject": "a {colour} cube"}', "name": "{colour}"}
    (plain,) = load_jobs(row)
    assert (plain.arguments["prompt"], plain.name) == (row["prompt"], "{colour}.png")
    (filled,) = load_jobs({"colour": row["colour"], "prompt_template": row["prompt"]})
    assert json.loads(filled.arguments["prompt"]) == {"subject": 'a dark "red" cube'}


def test_template_flags_over_a_table_without_a_prompt(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Shape,Camera angle,number\ncube,../up,7\n")
    templates = ["--prompt-template", "a {shape} from {camera angle}", "--name-template", "{Camera angle}/{number:03}"]
    assert main(["batch", str(tmp_path / "rows.csv"), "--dry-run", *templates]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["prompt"], row["name"], row["Shape"]) == ("a cube from ../up", "__up/007.png", "cube")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt_template": "a {colur}", "colour": "red"}, r"uses \{colur\}.*It has colour"),
        ({"prompt_template": "a cube", "prompt": "a cone"}, "not both"),
        ({"prompt": "a", "seed": 1, "grid": {"seed": [1]}}, "given twice"),
        ({"prompt": "a", "grid": {"seed": 3}}, "a list of values"),
        ({"prompt": "a", "grid": {"x": range(2000), "y": range(2000)}}, "OMNI_MAX_JOBS"),
        ({"prompt": "a", "name": "x", "grid": {"seed": [1, 2]}}, "`name_template`"),
        ({"prompt": "a", "name": "index.html/x"}, "taken for a file"),
    ],
)
def test_faults_of_templates_and_grids(row, message):
    with pytest.raises(JobFileError, match=message):
        load_jobs(row)


def test_columns_that_templates_use_are_labels_and_stay_so_in_a_dry_run(load):
    table = "prompt,prompt_template,weight,model,sheed,label:count\n,{count} {model} cars {sheed},1,T,x,3\nb,,2,S,y,4\n"
    jobs = load("a.csv", table)
    assert [job.arguments["prompt"] for job in jobs] == ["3 T cars x", "b"]
    assert jobs[1].labels == {"weight": "2", "model": "S", "sheed": "y", "count": "4"}
    assert load_jobs([job.as_row() for job in jobs]) == jobs
    (job,) = load("b.csv", "prompt,step\na,2\n", name_template="stage-{step}")
    assert (job.name, job.labels) == ("stage-2.png", {"step": "2"})


@pytest.mark.parametrize("column", ["prompt_template", "negative_prompt_template", "name_template"])
@pytest.mark.parametrize(
    "field", ["{}", "{0}", "{hue!r}", "{hue:>9}", "{hue[0]}", "{ hue }", "{{hue}}", "{hue", "{a|b}"]
)
def test_braces_that_cannot_be_filled_are_refused(column, field):
    prompt = {} if column == "prompt_template" else {"prompt": "a"}
    with pytest.raises(JobFileError, match="braces that cannot be filled"):
        load_jobs({column: f"a {field} wall", "hue": "red", **prompt})


def test_a_json_template_is_filled_in_its_keys_and_numbers_and_checked_in_its_strings():
    def caption(template):
        return json.loads(load_jobs({"prompt_template": template, "kind": "cat", "k": 2})[0].arguments["prompt"])

    assert caption({"{kind}": ["{k}"]}) == {"cat": ["2"]}
    assert caption('{"number": {k}, "of": "{kind}"}') == {"number": 2, "of": "cat"}
    with pytest.raises(JobFileError, match="braces that cannot be filled"):
        caption('{"of": "{kind.title}"}')


@on_linux
@pytest.mark.parametrize(
    ("job", "variable"),
    [
        ({"prompt_template": {"parts": ["{x}"] * 9000}}, "PROMPT_CHARACTERS"),
        ({"prompt": "a", "negative_prompt_template": "{x}" * 9000}, "PROMPT_CHARACTERS"),
        ({"prompt_template": "{x} {i}", "grid": {"i": range(10**5)}}, "FILLED_CHARACTERS"),
        ({"prompt": "a", "grid": {"i": range(10**30)}}, "JOBS"),
    ],
)
def test_templates_and_grids_are_bounded_before_they_take_memory(job, variable, monkeypatch):
    monkeypatch.setenv("OMNI_MAX_FILLED_CHARACTERS", str(10**7))
    monkeypatch.setenv("OMNI_MAX_JOBS", str(10**5))
    with memory_capped(), pytest.raises(JobFileError, match=f"OMNI_MAX_{variable}"):
        load_jobs(job | {"x": "y" * 80_000})


@pytest.mark.parametrize("kind", [np.array, torch.tensor, pd.Series, pd.Index, iter, tuple])
def test_a_grid_takes_any_sequence(kind):
    jobs = load_jobs({"prompt_template": "{k} cats", "grid": {"k": kind([2, 3]), "steps": kind([4, 5])}})
    described = [(job.arguments["prompt"], job.arguments["num_inference_steps"], job.labels["k"]) for job in jobs]
    assert described == [("2 cats", 4, 2), ("2 cats", 5, 2), ("3 cats", 4, 3), ("3 cats", 5, 3)]
