"""Ray-marches each solid once into a sprite. The camera is orthographic, so a sprite is right at any position."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 112  # a sprite's side in pixels
FOOT = (72, 56)  # the row and column where the solid's axis meets the table
SUPERSAMPLE = 3
TILT = math.radians(24)
RIGHT = torch.tensor([1.0, 0.0, 0.0])
UP = torch.tensor([0.0, math.cos(TILT), -math.sin(TILT)])
TO_CAMERA = torch.tensor([0.0, math.sin(TILT), math.cos(TILT)])
TO_LIGHT = F.normalize(torch.tensor([-0.5, 0.85, 0.42]), dim=0)
BEVEL = 0.04

Distance = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sprite:
    """Planes of [SIDE, SIDE]. `diffuse` and `gloss` are already multiplied by `cover`."""

    cover: Tensor
    diffuse: Tensor
    gloss: Tensor
    shadow: Tensor  # the share of light that still reaches the table


def _outside(excess: Tensor) -> Tensor:
    return excess.clamp(min=0).norm(dim=-1) + excess.amax(-1).clamp(max=0) - BEVEL


def _distance(shape: str, turn: int) -> Distance:
    """The signed distance to a solid of radius about 1 that stands on the plane y = 0."""
    cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))

    def distance(points: Tensor) -> Tensor:
        x, y, z = points.unbind(-1)
        radial = torch.hypot(x, z)
        match shape:
            case "sphere":
                return torch.hypot(radial, y - 0.98) - 0.98
            case "cube":
                return _outside(torch.stack([cos * x + sin * z, y - 0.73, cos * z - sin * x], -1).abs() - 0.69)
            case "cylinder":
                return _outside(torch.stack([radial - 0.72, (y - 0.9).abs() - 0.86], -1))
            case _:
                return torch.maximum(0.92 * radial + 0.392 * (y - 2.25), -y)

    return distance


def _sunlight(distance: Distance, points: Tensor) -> Tensor:
    """1 in full light and 0 in full shadow, with a penumbra that widens away from the solid."""
    clearance = torch.stack([distance(points + reach * TO_LIGHT) / reach for reach in torch.linspace(0.03, 3, 40)])
    return torch.sigmoid(14 * clearance.amin(0))


@cache
def sprite(shape: str, radius: int, turn: int) -> Sprite:
    distance = _distance(shape, turn)
    pixels = (torch.arange(SIDE * SUPERSAMPLE) + 0.5) / SUPERSAMPLE
    screen = ((FOOT[0] - pixels)[:, None, None] * UP + (pixels - FOOT[1])[None, :, None] * RIGHT) / radius
    points = screen + 4 * TO_CAMERA
    for _ in range(64):
        points = points - distance(points).clamp(max=1)[..., None] * TO_CAMERA
    cover = (distance(points) < 0.004).float()

    slopes = [distance(points + step) - distance(points - step) for step in 0.004 * torch.eye(3)]
    normals = F.normalize(torch.stack(slopes, -1), dim=-1)
    diffuse = 0.36 + 0.06 * normals[..., 1] + 0.66 * (normals @ TO_LIGHT).clamp(min=0)
    gloss = 0.55 * (normals @ F.normalize(TO_LIGHT + TO_CAMERA, dim=0)).clamp(min=0) ** 48

    table = screen - screen[..., 1:2] / TO_CAMERA[1] * TO_CAMERA
    contact = 1 - 0.4 * torch.exp(-7 * distance(table).clamp(min=0))
    shadow = (0.6 + 0.4 * _sunlight(distance, table)) * contact
    planes = torch.stack([cover, diffuse * cover, gloss * cover, shadow])
    return Sprite(*F.avg_pool2d(planes, SUPERSAMPLE))
