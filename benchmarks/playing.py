"""The `world-play` row: one `mini-world`, stepped and decoded, against real time."""

import statistics
from functools import partial
from random import Random

import torch
from torch import Tensor

from mini.evaluate_world import Rollout, steer
from mini.scenes import Scene, Solid, draw
from mini.world import CHUNK
from omni_pipelines import Cosmos3WorldPipeline
from omni_pipelines.apps.comparison import timed

FRAMES = 100


def play_row(repeats: int) -> bool:
    sim = Cosmos3WorldPipeline.from_pretrained("mini-world")
    scene = Scene("white", (Solid("cube", "red", 64, 96, 24, 30),))
    actions = steer(Random(0), scene, FRAMES)

    def play(actions: Tensor) -> Tensor:
        with sim.start("A red cube.", image=draw(scene), seed=0, output_type="pt") as world:
            return torch.cat([world.frame[None], *map(world.step, actions.split(CHUNK))])

    play(actions[:8])
    runs = [timed(partial(play, actions)) for _ in range(repeats)]
    rates = [FRAMES / seconds for _, seconds in runs]
    print(f"{statistics.median(rates):.0f} frames a second ({min(rates):.0f} to {max(rates):.0f} in {repeats} runs)")
    return Rollout(scene, actions, runs[0][0]).keeps_solid()
