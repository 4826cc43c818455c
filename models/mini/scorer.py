"""Reads the solids off an image by their colour, outline and shading. It learns nothing, so it shares no fault."""

from dataclasses import dataclass
from functools import cache
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from mini.scenes import COLOURS, SHAPES, SIZE, TURNS, Scene, Solid, draw, place_of

MIN_OVERLAP = 0.88  # of an outline with the true shape's; a blob that is no solid falls below it
_THUMBNAIL = 32


@dataclass(frozen=True)
class Sighting:
    colour: str
    shape: str | None  # None if it is like no solid
    x: float  # the centre of its bounding box
    y: float

    @property
    def place(self) -> str:
        return place_of(self.x)


def _paint(image: Tensor) -> Tensor:
    """Each pixel's index in COLOURS, or -1 for the dull colours of wall and table."""
    brightest, darkest = image.amax(0), image.amin(0)
    vivid = (brightest - darkest > 0.62 * brightest) & (brightest > 0.2)
    palette = torch.tensor(list(COLOURS.values()))
    hues = F.normalize(palette - palette.amin(1, keepdim=True))
    return torch.where(vivid, torch.einsum("kc,chw->khw", hues, image - darkest).argmax(0), -1)


def _blobs(image: Tensor) -> list[tuple[str, tuple[float, float], Tensor]]:
    """Colour, centre and a thumbnail [outline, shading] of each run of columns that holds a solid."""
    paint, blobs = _paint(image), []
    counts = torch.stack([(paint == index).sum(0) for index in range(len(COLOURS))])
    owners = torch.where(counts.amax(0) >= 2, counts.argmax(0), -1).tolist()
    for index, run in groupby(range(len(owners)), owners.__getitem__):
        columns = list(run)
        window = slice(columns[0], columns[-1] + 1)
        mask = paint[:, window] == index
        if index < 0 or mask.sum() < 40:
            continue
        mask = mask.cummax(0).values & mask.flip(0).cummax(0).values.flip(0)  # solids are convex: fill highlights
        rows = mask.any(1)
        brightness = image[:, :, window].amax(0)
        planes = torch.stack([mask.float(), mask * brightness / brightness[mask].mean()])[:, rows]
        thumbnail = F.interpolate(planes[None], (_THUMBNAIL, _THUMBNAIL), mode="area")[0]
        top, *_, bottom = rows.nonzero()[:, 0].tolist()
        centre = (columns[0] + columns[-1] + 1) / 2, (top + bottom + 1) / 2
        blobs.append((list(COLOURS)[index], centre, thumbnail))
    return blobs


@cache
def _models() -> list[tuple[str, Tensor]]:
    poses = [(shape, turn) for shape in SHAPES for turn in (TURNS if shape == "cube" else (0,))]
    images = [draw(Scene("black", (Solid(shape, "blue", 64, 100, 24, turn),))) for shape, turn in poses]
    return [(shape, _blobs(image)[0][2]) for (shape, _), image in zip(poses, images, strict=True)]


def look(image: Tensor) -> list[Sighting]:
    """The solids in an image ([3, height, width] in 0..1), from left to right."""
    sightings = []
    for colour, centre, thumbnail in _blobs(image):
        shape, model = min(_models(), key=lambda pair: float((pair[1] - thumbnail).square().sum()))
        overlap = torch.minimum(model[0], thumbnail[0]).sum() / torch.maximum(model[0], thumbnail[0]).sum()
        sightings.append(Sighting(colour, shape if overlap >= MIN_OVERLAP else None, *centre))
    return sightings


def locate(image: Tensor) -> tuple[float, float]:
    """The x and y of an image's one solid. They are NaN if it has none, or several."""
    centres = [centre for _, centre, _ in _blobs(image)]
    return centres[0] if len(centres) == 1 else (torch.nan, torch.nan)


def shows(image: Tensor, scene: Scene) -> bool:
    """Whether it has the scene's solids, each of the right colour and shape in the right place, and no others."""
    wanted = [(solid.colour, solid.shape, solid.place) for solid in sorted(scene.solids, key=lambda solid: solid.x)]
    return [(seen.colour, seen.shape, seen.place) for seen in look(image)] == wanted


def follows(frames: Tensor, scene: Scene, motion: str) -> bool:
    """Whether the scene's one solid is in every frame, never steps back, and travels a quarter of the image."""
    (solid,), sightings = scene.solids, [look(frame) for frame in frames]
    if any([(seen.colour, seen.shape) for seen in frame] != [(solid.colour, solid.shape)] for frame in sightings):
        return False
    steps = torch.tensor([seen.x for (seen,) in sightings]).diff() * (1 if motion == "right" else -1)
    return bool(steps.min() >= 0 and steps.sum() >= SIZE / 4)
