"""The one way in which a judge is called."""

from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.judges import require_judgeable, score

IMAGES, PROMPTS = [Image.new("RGB", (8, 8))] * 2, ["a", "b"]


@pytest.mark.parametrize(
    "result",
    [[1, 0], (True, False), np.array([1, 0]), torch.tensor([[1.0], [0.0]]), [torch.tensor(1), np.False_], iter([1, 0])],
)
def test_any_numbers_become_floats(result):
    scores = score(lambda samples, prompts: result, IMAGES, PROMPTS)
    assert scores == [1.0, 0.0] and {type(one) for one in scores} == {float}


@pytest.mark.parametrize(
    "result", [None, 1.0, "10", {0: 1, 1: 0}, [1], [1, 2, 3], [1, None], ["1", 0], [1, np.nan], [np.inf, 0], np.eye(2)]
)
def test_anything_else_is_an_error(result):
    with pytest.raises(ArgumentError, match="`judge`"):
        score(lambda samples, prompts: result, IMAGES, PROMPTS)


def test_a_judge_gets_what_it_names_and_cannot_change_the_samples():
    def judge(samples, prompts, labels, *, fps=None):
        samples[0].thumbnail((2, 2))
        return [own.get("n", 0) + (rate or 0) for own, rate in zip(labels, fps, strict=True)]

    assert score(judge, IMAGES, PROMPTS, labels=[{"n": 1}, {"n": 2}], sources=["a", "b"], fps=[10, 20]) == [11, 22]
    assert score(judge, IMAGES, PROMPTS) == [0, 0] and IMAGES[0].size == (8, 8)
    assert score(partial(judge, fps=[3, 4]), IMAGES, PROMPTS, fps=[10, 20]) == [3, 4]


@pytest.mark.parametrize("judge", ["mini-judge", dict, lambda image: 1, lambda samples, prompts, more: 1])
def test_what_is_no_judge_is_refused_early(judge):
    with pytest.raises(ArgumentError, match="`judge` should"):
        require_judgeable(judge, PROMPTS)
