"""Small inputs for the tiny world models, and a look into their pages."""

import numpy as np
import torch
from PIL import Image

from omni_pipelines.diffusion.engine import Engine
from tests.helpers.checkpoints import seeded

SIZE = {"height": 32, "width": 64}


def random_frames(count, seed=0, height=32, width=64):
    pixels = np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)
    return [Image.fromarray(frame) for frame in pixels]


def random_rows(count=8, seed=0):
    return torch.randn(count, 59, generator=seeded(seed))


SCENE = {"prompt": "a robot", "image": random_frames(1)[0], "seed": 3, **SIZE}


def stores_of(sim):
    return list(Engine.of(sim.transformer).frame_stores.values())


def audit(sim, worlds):
    """The pages in use are exactly those of these worlds, and no page has two owners. Returns their number."""
    rollouts = [world._state.rollout for world in worlds if not world.closed]
    assert {rollout.scene.store for rollout in rollouts} == set(stores_of(sim))
    total = 0
    for store in stores_of(sim):
        own = [rollout for rollout in rollouts if rollout.scene.store is store]
        owners = {pages for rollout in own for pages in (rollout.scene.text, *rollout.history.frames)}
        numbers = [number for pages in owners for number in pages.numbers]
        stats = store.stats
        assert len(set(numbers)) == len(numbers) == stats.used_pages and not stats.cached_pages
        total += len(numbers)
    assert not Engine.of(sim.transformer).scheduler.accounts
    return total
