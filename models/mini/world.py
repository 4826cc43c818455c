"""The rules of `mini-world`: one solid goes where the actions send it, and stops at the edges of the table."""

import torch
from torch import Tensor

from mini.scenes import COLOURS, SHAPES, TABLES, TURNS, Scene, Solid

CHUNK = 2  # frames in a step
SPEED = 4  # pixels a frame, for a full action
STEP = SPEED * torch.tensor([1.0, -1.0])  # an action is right and up, and y grows downwards
LOWEST, HIGHEST = torch.tensor([28.0, 68.0]), torch.tensor([100.0, 112.0])  # the x and y of the solid's foot
BODIES = [
    (shape, radius, turn) for shape in SHAPES for radius in (24, 28) for turn in (TURNS if shape == "cube" else (0,))
]
KINDS = [(table, colour, body) for table in TABLES for colour in COLOURS for body in BODIES]


def scene_of(kind: int, x: int, y: int) -> Scene:
    table, colour, (shape, radius, turn) = KINDS[kind]
    return Scene(table, (Solid(shape, colour, x, y, radius, turn),))


def travel(start: Tensor, actions: Tensor) -> Tensor:
    """The position after each action [..., frames, 2], from `start` [..., 2]."""
    path = [start]
    for action in actions.unbind(-2):
        path.append((path[-1] + STEP * action).clamp(LOWEST, HIGHEST))
    return torch.stack(path[1:], -2)
