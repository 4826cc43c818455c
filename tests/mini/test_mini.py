"""The built-in checkpoint, and the scorer and recipe behind it."""

from dataclasses import replace
from random import Random

import pytest
import torch
import torch.nn.functional as F

from mini.evaluate import score_images, score_videos
from mini.scenes import COLOURS, SHAPES, Scene, Solid, draw, moved, random_scene
from mini.scorer import follows, look, shows
from mini.training import fit
from omni_models.loading.files import BUILTIN
from omni_pipelines import Cosmos3VideoPipeline


def test_the_scorer_accepts_drawn_scenes_and_rejects_each_kind_of_mistake():
    rng = Random(0)
    for n in range(40):
        scene = random_scene(rng, 1 + n % 2)
        image, (first, *rest) = draw(scene), scene.solids
        assert shows(image, scene)
        assert shows((image + 0.01 * torch.randn_like(image)).clamp(0, 1), scene)
        mistakes = [
            (replace(first, colour=rng.choice([c for c in COLOURS if c != first.colour])), *rest),
            (replace(first, shape=rng.choice([s for s in SHAPES if s != first.shape])), *rest),
            (replace(first, x=64 if first.place != "middle" else 32), *rest),
            tuple(rest),
        ]
        assert not any(shows(image, Scene(scene.table, solids)) for solids in mistakes)


def test_the_scorer_sees_no_shape_in_a_blend_of_two():
    cone, sphere = (
        draw(Scene("black", (Solid(shape, "red", 64, y, 24),))) for shape, y in (("cone", 96), ("sphere", 80))
    )
    assert [seen.shape for seen in look(F.avg_pool2d(torch.maximum(cone, sphere.roll(12, 2)), 3, 1, 1))] == [None]


@pytest.mark.parametrize(("solids", "share"), [(1, 0.95), (2, 0.8)])
def test_mini_follows_phrasings_it_was_not_trained_on(ours, solids, share):
    assert sum(score_images(ours("mini"), 20, solids)) >= share * 20


def test_the_scorer_tells_the_way_a_solid_moves():
    scene = Scene("wooden", (Solid("cone", "orange", 32, 96, 24),))
    frames = torch.stack([draw(moved(scene, "right", frame)) for frame in range(9)])
    assert follows(frames, scene, "right") and follows(frames.flip(0), scene, "left")
    for wrong in (frames.flip(0), frames[[4] * 9], frames[[0, 1, 5, 3, 8]], frames.flip(2)):
        assert not follows(wrong, scene, "right")


@pytest.mark.parametrize("from_image", [False, True])
def test_mini_moves_a_solid_as_told(ours, from_image):
    assert sum(score_videos(ours("mini", Cosmos3VideoPipeline), 3, from_image=from_image)) == 3


def test_the_readmes_prompt(ours):
    (image,) = ours("mini")("A red cube on a white table, studio lighting.", seed=0, output_type="pt").images
    assert [(seen.colour, seen.shape) for seen in look(image)] == [("red", "cube")]
    assert image[:, -4:, :8].min() > 0.85


def test_mini_is_small_and_computes_in_float32(ours):
    assert sum(file.stat().st_size for file in (BUILTIN / "mini").rglob("*")) <= 25e6
    assert ours("mini").dtype == ours("mini").vae.dtype == torch.float32


def test_resumed_training_equals_unbroken_training(tmp_path, monkeypatch):
    monkeypatch.setattr("mini.training.SAVE_EVERY", 3)

    def train(folder, fail_at=None):
        def losses(rng, progress):
            if progress == fail_at:
                raise KeyboardInterrupt
            return {"loss": (model(torch.randn(8, 4)) - rng.random()).square().mean()}

        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        (tmp_path / folder).mkdir(exist_ok=True)
        fit(model, losses, matrices=[model.weight], steps=10, lr=0.1, checkpoint=tmp_path / folder / "run.pt")
        return model.weight

    with pytest.raises(KeyboardInterrupt):
        train("broken", fail_at=0.5)
    assert torch.equal(train("broken"), train("whole"))
