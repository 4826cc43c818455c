"""The built-in world model, and the rules, scorer and training pass behind it."""

from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest
import torch
from safetensors.torch import load_file

from mini.evaluate_world import TOLERANCE, Rollout, measure_speed, roll_out, score_first_frames, steer, unseen_rollouts
from mini.latents import CELLS, patchify
from mini.padded_forward import Frames, Prefix, predict_velocity, read_text, store_frame, tokenize
from mini.scenes import Scene, Solid, draw
from mini.scorer import locate
from mini.train_world import from_mini
from mini.world import HIGHEST, travel
from mini.world_lessons import SIGMAS
from omni_models.loading import files
from omni_pipelines import Cosmos3WorldPipeline

CONE = Scene("wooden", (Solid("cone", "green", 64, 90, 24),))


@pytest.fixture(scope="module")
def sim():
    return Cosmos3WorldPipeline.from_pretrained("mini-world")


def test_the_scorer_accepts_a_drawn_rollout_and_rejects_each_kind_of_mistake():
    actions = steer(Random(1), CONE, 12)
    path = [(64, 90), *travel(torch.tensor([64, 90]), actions).int().tolist()]

    def drawn(**last):
        solids = [replace(CONE.solids[0], x=x, y=y) for x, y in path]
        solids[-1] = replace(solids[-1], **last)
        return Rollout(CONE, actions, torch.stack([draw(replace(CONE, solids=(solid,))) for solid in solids]))

    assert drawn().keeps_solid() and drawn().worst_error() <= 1
    assert drawn(y=path[-1][1] - 10).worst_error() > TOLERANCE
    assert not drawn(colour="blue").keeps_solid() and not drawn(shape="cylinder").keeps_solid()


@pytest.mark.parametrize("action", [(1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0)])
def test_a_full_action_moves_the_solid_four_pixels_a_frame(sim, action):
    assert measure_speed(sim, action, 2) == pytest.approx(4, abs=0.3)


def test_the_solid_follows_its_path(sim):
    assert max(rollout.worst_error() for rollout in unseen_rollouts(sim, 4, 24)) <= TOLERANCE


def test_the_solid_keeps_its_colour_and_shape_for_200_frames(sim):
    assert unseen_rollouts(sim, 1, 200, edges=True)[0].keeps_solid()


def test_the_solid_stops_at_the_edge(sim):
    last = roll_out(sim, CONE, torch.tensor([[1.0, 0.0]] * 20), seed=0).frames[-1]
    assert locate(last)[0] == pytest.approx(float(HIGHEST[0]), abs=3)


def test_a_prompt_alone_draws_the_first_frame(sim):
    assert sum(score_first_frames(sim, 10)) >= 9


def test_it_stores_at_most_3_mb():
    assert sum(file.stat().st_size for file in (files.BUILTIN / "mini-world").rglob("*")) <= 3e6


def test_a_saved_copy_stands_alone(sim, tmp_path):
    sim.save_pretrained(tmp_path)
    copy = Cosmos3WorldPipeline.from_pretrained(tmp_path)
    assert torch.equal(*(roll_out(model, CONE, torch.ones(4, 2), seed=0).frames for model in (sim, copy)))


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def test_the_training_pass_makes_the_pipelines_rollout(sim, monkeypatch):
    """The noise is the published sampler's, which seeds each draw by its frame and step."""
    monkeypatch.setattr("mini.padded_forward.FAST_DTYPE", torch.float32)
    model, prompt, actions = from_mini(), "A green cone.", steer(Random(1), CONE, 6, analogue=True)
    model.load_state_dict(load_file(files.locate("mini-world", []) / f"transformer/{files.WEIGHTS}.safetensors"))
    latents = sim(prompt, image=draw(CONE), actions=actions, seed=0, output_type="latent").frames
    expected, rows = patchify(latents.movedim(1, -1)), torch.cat([torch.zeros(1, 2), actions])[None]

    def frames(patches, first):
        indexes = first + torch.arange(patches.shape[1])
        return Frames(patches, CELLS.expand(1, len(indexes), -1, -1), indexes[None], rows[:, indexes])

    def noise(seed):
        drawn = torch.randn(1, 8, 2, 16, 16, generator=torch.Generator().manual_seed(seed))
        return patchify(drawn.movedim(1, -1))

    ids, lengths = tokenize(sim.text_tokenizer, [prompt])
    prefix = Prefix([(k, v) for _, k, v in read_text(model, ids, 6)], lengths, ids.shape[1])
    for last in range(5):
        prefix, _ = store_frame(model, prefix, frames(expected[:, last : last + 1], last))
        prefix = prefix.without(65, 130) if last > 1 else prefix
        if last % 2:
            continue
        x = noise(last + 1)
        for step, (sigma, after) in enumerate(pairwise([*SIGMAS, 0]), 1):
            velocity, _ = predict_velocity(
                model, prefix, frames(x, last + 1), torch.tensor([1000 * sigma]), torch.ones(1, 2)
            )
            x = (x - sigma * velocity).lerp(noise(1000003 * (last + 1) + 9176 * step), after)
        torch.testing.assert_close(x, expected[:, last + 1 : last + 3], atol=1e-3, rtol=0)
