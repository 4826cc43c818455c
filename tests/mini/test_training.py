"""With its default settings, mini learns a night sky from 24 images and draws it for other prompts."""

import json
from random import Random

import torch

from mini.scenes import HORIZON, backdrop, draw, random_scene
from mini.scorer import look
from mini.train import DEFAULTS
from omni_models.loading.files import BUILTIN
from omni_pipelines import train_lora
from omni_pipelines.media.pixels import to_pil
from tests.helpers.checkpoints import load


def at_night(scene):
    image, rows = draw(scene), torch.arange(128)[:, None]
    is_wall = ((image - backdrop(scene.table)).abs().amax(0) < 0.1) & (rows < HORIZON)
    is_moon = (rows - 20) ** 2 + (torch.arange(128) - 106) ** 2 < 12**2
    return torch.where(is_wall, torch.where(is_moon, 0.93, 0.13), image)


def test_it_learns_a_night_sky(tmp_path):
    (data := tmp_path / "data").mkdir()
    rng = Random(0)
    scenes = [scene for _ in range(60) if (scene := random_scene(rng, 1)).solids[0].colour != "purple"][:24]
    for number, scene in enumerate(scenes):
        ((solid,), (image,)) = scene.solids, to_pil(at_night(scene)[None])
        image.save(data / f"{number}.png")
        caption = f"A {solid.colour} {solid.shape} on the {solid.place} of a {scene.table} table at night"
        (data / f"{number}.txt").write_text(caption)
    pipe = load("mini", lora={train_lora("mini", data, tmp_path / "out").path: 1.0})

    prompts = [f"A purple {shape} on the left of a white table at night" for shape in ("cube", "sphere", "cone")]
    after, before = (pipe(prompts, seed=0, output_type="pt", lora=lora).images for lora in (None, {}))
    sky, moon = (..., slice(0, 20), slice(0, 80)), (..., slice(16, 24), slice(102, 110))
    assert after[sky].max() < 0.3 < before[sky].min() and after[moon].mean() > 0.75 > before[moon].mean()
    seen = [(solid.colour, solid.shape, solid.place) for image in after for solid in look(image)]
    assert seen == [("purple", shape, "left") for shape in ("cube", "sphere", "cone")]


def test_training_mini_again_would_write_the_defaults_that_it_ships_with():
    assert json.loads((BUILTIN / "mini/omni_defaults.json").read_text()) == DEFAULTS
