"""What a `Judge` takes, and what `--judge` names."""

import sys

import numpy as np
import pytest

from omni_pipelines import ArgumentError, CheckpointError, Judge
from omni_pipelines.judging.loading import load_judge

PROMPT = "a red cube"


@pytest.fixture
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def test_samples_come_in_any_form(ours, tmp_path):
    judge, result = Judge.from_pretrained("mini-judge"), ours("mini")([PROMPT] * 2, seed=0, num_inference_steps=4)
    expected, paths = judge(result.images, [PROMPT] * 2), result.save(tmp_path / "a.png")
    assert expected[0] != expected[1]
    for samples in (result, paths, tuple(map(str, paths)), np.stack(result.images)):
        assert judge(samples, PROMPT) == expected
    assert judge(paths[0], PROMPT) == expected[:1] and judge([], []) == []
    assert judge(paths * 9, PROMPT) == expected * 9
    with pytest.raises(ArgumentError, match="`prompts` should have an entry for each of 2 samples"):
        judge(result, [PROMPT])
    with pytest.raises(FileNotFoundError, match="`samples`: there is no file"):
        judge("none.png", PROMPT)


def test_a_function_is_found_in_a_module_or_a_file(in_own_folder):
    (in_own_folder / "my_judges.py").write_text("def one(samples, prompts): return [1]")
    (in_own_folder / "deep").mkdir()
    (in_own_folder / "deep/my_file.py").write_text("class Kit:\n    two = lambda samples, prompts: [2]")
    assert load_judge("my_judges:one")(0, 0) == [1]
    assert load_judge("deep/my_file.py:Kit.two", ask=())(0, 0) == [2]


@pytest.mark.parametrize(
    ("name", "ask", "error", "message"),
    [
        ("my_absent:f", None, ArgumentError, "no module 'my_absent'"),
        ("absent.py:f", None, ArgumentError, "no file absent.py"),
        ("my_judges.py", None, ArgumentError, "as in my_judges.py:score"),
        ("my_judges:g", None, ArgumentError, "my_judges has no 'g'"),
        ("my_judges:f", None, ArgumentError, r"two lists, \(samples, prompts\)"),
        ("my_judges:f", "Is it?", ArgumentError, "takes no question"),
        ("my_broken:f", None, ModuleNotFoundError, "my_absent"),
        ("json.py:f", None, ArgumentError, "another module named json"),
        ("reasoner", None, ArgumentError, "needs a loaded Cosmos3"),
        ("mini-judge", "Is it?", ArgumentError, "takes no question"),
        ("mini-jugde", None, CheckpointError, "mini-judge"),
    ],
)
def test_a_wrong_name_says_what_is_wrong(in_own_folder, name, ask, error, message):
    for file in ("my_judges.py", "json.py"):
        (in_own_folder / file).write_text("def f(image): return 1")
    (in_own_folder / "my_broken.py").write_text("import my_absent")
    with pytest.raises(error, match=message):
        load_judge(name, ask=ask)
