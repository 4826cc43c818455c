"""mini-judge, on scenes that are drawn from their description."""

import json
from dataclasses import replace
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from mini import write_judge
from mini.evaluate import held_out
from mini.phrasing import describe
from mini.scenes import COLOURS, SHAPES, VIDEO_FRAMES, Scene, Solid, draw, moved, random_scene
from omni_models.loading.files import BUILTIN
from omni_pipelines import ArgumentError, Judge
from omni_pipelines.judging.mini.claims import read_claims

CUBE, CONE = Solid("cube", "red", 32, 100, 21, 30), Solid("cone", "blue", 96, 100, 21)
PAIR = Scene("white", (CUBE, CONE))


@pytest.fixture(scope="module")
def judge():
    return Judge.from_pretrained("mini-judge")


def test_the_shipped_files_are_those_of_minis_scenes_and_words():
    folder = BUILTIN / "mini-judge"
    assert json.loads((folder / "config.json").read_text()) == json.loads(json.dumps(write_judge.config()))
    torch.testing.assert_close(load_file(folder / "model.safetensors"), write_judge.thumbnails(), atol=0.02, rtol=0)


def test_it_reads_the_prompts_that_mini_was_trained_on():
    rng, vocabulary, read_right = Random(0), write_judge.config()["vocabulary"], 0
    for number in range(1000):
        scene = random_scene(rng, 1 + number % 2)
        prompt, wanted = describe(rng, scene, "left" if number % 10 == 0 else None)
        claims = read_claims(prompt, vocabulary)
        solids = {(solid.colour, solid.shape) for solid in claims.solids}
        found = (solids, claims.table, claims.motion)
        read_right += found == (set(wanted.solids.values()), wanted.table, wanted.motion)
    assert read_right >= 990  # Stray words are mixed in anywhere.


def test_a_scene_passes_and_fails_once_one_fact_is_changed(judge):
    def other(names, name):
        return next(one for one in names if one != name)

    for prompt, scene in held_out(8, 1) + held_out(6, 2):
        first, *rest = scene.solids
        changes = [{"colour": other(COLOURS, first.colour)}, {"shape": other(SHAPES[1:], first.shape), "turn": 0}]
        changes += [] if rest else [{"x": other((32, 96), first.x)}]
        wrong = [replace(scene, solids=(replace(first, **change), *rest)) for change in changes]
        right, *scores = judge([draw(one) for one in (scene, *wrong, replace(scene, solids=rest))], prompt)
        assert right > 0.8 and max(scores) <= 0.5, prompt


@pytest.mark.parametrize(
    ("prompt", "passes"),
    [
        ("a blue cone and a red cube", True),
        ("A cube and a cone.", True),
        ("a solid red box, and on the right a cone, on a pale desk", True),
        ("a red cube to the left of a blue cone", True),
        ("a red cube to the right of a blue cone", False),
        ("a blue cone, with a red cube to its left", True),
        ("to the left of a red cube is a blue cone", False),
        ("a blue cube and a red cone", False),
        ("a red cube on the right and a blue cone on the left", False),
        ("a red cube and a blue cone on a black table", False),
        ("a white cube and a blue cone", False),
        ("a red cube", False),
        ("two red cubes and a blue cone", False),
    ],
)
def test_it_holds_an_image_to_what_the_prompt_names(judge, prompt, passes):
    (score,) = judge(draw(PAIR), prompt)
    assert score > 0.8 if passes else score <= 0.5


def test_a_smeared_table_fails(judge):
    smeared = draw(PAIR)
    smeared[:, 110:, :64] = draw(replace(PAIR, table="wooden"))[:, 110:, :64]
    assert judge(smeared, "a cube and a cone")[0] <= 0.5


def test_a_video_has_to_move_as_it_is_told(judge):
    frames = [draw(moved(Scene("black", (CUBE,)), "right", frame)) for frame in range(VIDEO_FRAMES)]
    right, *wrong = judge([frames, frames[::-1], frames[:1] * 9], "a red cube moving from left to right")
    assert right > 0.8 and max(wrong) <= 0.5


@pytest.mark.parametrize("prompt", ["", "a cat", "no cube", "some cubes", "a cube " * 4, "a cube" + " la" * 10_000])
def test_a_prompt_that_it_cannot_read_is_an_error(judge, prompt):
    with pytest.raises(ArgumentError, match="reads plain prompts"):
        judge.check_arguments([prompt])
