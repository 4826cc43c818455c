"""What `mini` learns to draw: one or two solids on a table."""

from dataclasses import dataclass, replace
from functools import cache
from random import Random

import torch
from torch import Tensor

from mini.solids import FOOT, SIDE, sprite
from omni_pipelines.judging.mini.detection import place_of

SIZE = 128
HORIZON = 56
SHAPES = ("cube", "sphere", "cone", "cylinder")
COLOURS = {
    "red": (0.92, 0.11, 0.12),
    "green": (0.13, 0.74, 0.24),
    "blue": (0.13, 0.36, 0.98),
    "yellow": (1.0, 0.88, 0.10),
    "purple": (0.62, 0.20, 0.88),
    "orange": (1.0, 0.50, 0.04),
}
TABLES = {"white": (0.94, 0.94, 0.93), "black": (0.15, 0.15, 0.17), "wooden": (0.62, 0.47, 0.34)}
PLACES = ("left", "middle", "right")
MOTIONS = ("left", "right")
VIDEO_FRAMES = 9
SPEED = 8  # pixels a frame
TURNS = (30, 60)  # of a cube, in degrees


@dataclass(frozen=True)
class Solid:
    shape: str
    colour: str
    x: int  # the pixel where its axis meets the table
    y: int
    radius: int
    turn: int = 0

    @property
    def place(self) -> str:
        return place_of(self.x)


@dataclass(frozen=True)
class Scene:
    table: str
    solids: tuple[Solid, ...]


def random_scene(rng: Random, count: int) -> Scene:
    """Poses come from a short list: a small model learns a few poses crisply and a continuum with wobbling edges."""
    if count == 1:
        poses = [(rng.choice((32, 64, 96)), rng.choice((96, 104)), rng.choice((24, 28)))]
    else:
        columns = rng.choice([(32, 96), (32, 96), (24, 72), (56, 104)])
        poses = [(x, rng.choice((92, 100)), 21) for x in columns]
    solids = []
    for pose in poses:
        shape = rng.choice(SHAPES)
        solids.append(Solid(shape, rng.choice(list(COLOURS)), *pose, rng.choice(TURNS) if shape == "cube" else 0))
    return Scene(rng.choice(list(TABLES)), tuple(solids))


def moved(scene: Scene, motion: str | None, frame: int) -> Scene:
    shift = {None: 0, "left": -SPEED, "right": SPEED}[motion] * frame
    return replace(scene, solids=tuple(replace(solid, x=solid.x + shift) for solid in scene.solids))


@cache
def backdrop(table: str) -> Tensor:
    """The empty room, [3, SIZE, SIZE] in 0..1."""
    rows = torch.arange(SIZE)[:, None].float()
    wall = torch.lerp(torch.tensor([0.50, 0.56, 0.65]), torch.tensor([0.74, 0.78, 0.83]), rows / HORIZON)
    light = 0.9 + 0.1 * (rows - HORIZON) / (SIZE - HORIZON)
    if table == "wooden":
        plank, depth = (rows - HORIZON) // 18, (rows - HORIZON) % 18
        light = light * (1 + 0.05 * torch.sin(2.4 * plank) + 0.015 * torch.sin(0.9 * rows) - 0.22 * (depth == 17))
    column = torch.where(rows < HORIZON, wall, light * torch.tensor(TABLES[table]))
    return column.T[:, :, None].expand(3, SIZE, SIZE)


def draw(scene: Scene) -> Tensor:
    """The scene as [3, SIZE, SIZE] in 0..1."""
    canvas = torch.zeros(3, SIZE + 2 * SIDE, SIZE + 2 * SIDE)  # a margin, so that sprites may cross the edge
    image = canvas[:, SIDE:-SIDE, SIDE:-SIDE].copy_(backdrop(scene.table))
    placed = []
    for solid in scene.solids:
        top, left = SIDE + solid.y - FOOT[0], SIDE + solid.x - FOOT[1]
        window, planes = canvas[:, top : top + SIDE, left : left + SIDE], sprite(solid.shape, solid.radius, solid.turn)
        window *= planes.shadow
        placed.append((window, planes, torch.tensor(COLOURS[solid.colour])[:, None, None]))
    for window, planes, colour in placed:
        window.mul_(1 - planes.cover).add_(colour * planes.diffuse + planes.gloss)
    return image.clamp(0, 1)
