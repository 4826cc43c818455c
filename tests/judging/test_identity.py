"""A function's identity changes with whatever decides its scores, and with nothing else."""

import site
import sys
from types import ModuleType

import pytest

from omni_pipelines.judging.identity import identify_judge

SOURCE = """
import functools, threading, torch
import numpy as np

LIMIT, WEIGHTS, TABLE = 0.5, {"red": [1, 2]}, np.arange(3)
HEAD, LOCK = torch.nn.Linear(2, 1), threading.Lock()
torch.nn.init.constant_(HEAD.weight, 4), torch.nn.init.zeros_(HEAD.bias)
UNUSED = 1

class Rule:
    def __init__(self, offset):
        self.offset, self.me = offset, self

    def of(self, x):
        return x - self.offset

@functools.cache
def helper(x):
    return RULE.of(x) * 10 if x else helper(1)

def make(scale):
    @torch.no_grad()
    def judge(samples, prompts, power=6, bias=0):
        with LOCK:
            return [helper(x) * scale > LIMIT and (WEIGHTS, TABLE, HEAD, x in {"a", "b"}) for x in samples]
    return judge

RULE = Rule(7)
judge = functools.partial(make(8), bias=9)
"""


@pytest.fixture
def digest_of(monkeypatch):
    def digest(source, folder="/somewhere"):
        module = ModuleType("my_module")
        module.__file__ = f"{folder}/my_module.py"
        monkeypatch.setitem(sys.modules, "my_module", module)
        exec(compile(source, module.__file__, "exec"), vars(module))
        return identify_judge(module.judge)["digest"]

    return digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("> LIMIT", "< LIMIT"),
        ("0.5", "0.6"),
        ("[1, 2]", "[1, 3]"),
        ("arange(3)", "arange(4)"),
        ("weight, 4", "weight, 5"),
        ("x - self", "x + self"),
        ("* 10", "* 11"),
        ("power=6", "power=5"),
        ("Rule(7)", "Rule(6)"),
        ("make(8)", "make(7)"),
        ("bias=9", "bias=8"),
        ('"b"', '"c"'),
    ],
)
def test_it_changes_with_the_code_and_what_that_uses(digest_of, old, new):
    assert SOURCE.count(old) == 1
    assert digest_of(SOURCE.replace(old, new)) != digest_of(SOURCE)


def test_it_ignores_the_folder_comments_and_unused_names(digest_of):
    moved = "# A comment.\n\n" + SOURCE.replace("UNUSED = 1", "UNUSED = 2").replace('{"a", "b"}', '{"b", "a"}')
    assert digest_of(moved, "/elsewhere") == digest_of(SOURCE)


def test_an_installed_judge_is_known_by_its_code_too(digest_of):
    installed = site.getsitepackages()[0]
    assert digest_of(SOURCE, installed) != digest_of(SOURCE.replace("* 10", "* 11"), installed)


def test_a_stated_identity_counts_alone(digest_of):
    stated = SOURCE + "judge.identity = 'first'"
    assert digest_of(stated) == digest_of(stated.replace("0.5", "0.6")) != digest_of(stated.replace("first", "second"))
