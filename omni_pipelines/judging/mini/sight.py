"""Reads the solids off an image by their colour, outline and shading. It learns nothing, so it shares no fault."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SIZE = 128
PLACES = ("left", "middle", "right")
MIN_OVERLAP = 0.88  # of an outline with the true shape's; a blob that is no solid falls below it
_THUMBNAIL = 32

Palette = Mapping[str, Sequence[float]]  # RGB in 0..1, by name


def place_of(x: float) -> str:
    return PLACES[(x >= 48) + (x > 80)]


class Blob(NamedTuple):
    colour: str
    x: float  # the centre of its bounding box
    y: float
    thumbnail: Tensor  # [outline and shading, 32, 32]


@dataclass(frozen=True)
class Sighting:
    colour: str
    shape: str | None  # None if it is like no solid
    x: float
    y: float
    overlap: float  # of its outline with that of the nearest shape

    @property
    def place(self) -> str:
        return place_of(self.x)


def look(image: Tensor, colours: Palette, shapes: Mapping[str, Tensor]) -> list[Sighting]:
    """The solids in an image ([3, height, width] in 0..1), from left to right.

    Args:
        shapes: For each shape, the stacked thumbnails of its poses.
    """
    poses = [(shape, thumbnail) for shape, thumbnails in shapes.items() for thumbnail in thumbnails]
    sightings = []
    for colour, x, y, thumbnail in blobs(image, colours):
        shape, model = min(poses, key=lambda pose: float((pose[1] - thumbnail).square().sum()))
        overlap = float(torch.minimum(model[0], thumbnail[0]).sum() / torch.maximum(model[0], thumbnail[0]).sum())
        sightings.append(Sighting(colour, shape if overlap >= MIN_OVERLAP else None, x, y, overlap))
    return sightings


def blobs(image: Tensor, colours: Palette) -> list[Blob]:
    """Each run of columns that holds a solid."""
    paint, found = _paint(image, colours), []
    counts = torch.stack([(paint == index).sum(0) for index in range(len(colours))])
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
        filled = rows.nonzero()[:, 0].tolist()
        x, y = (columns[0] + columns[-1] + 1) / 2, (filled[0] + filled[-1] + 1) / 2
        found.append(Blob(list(colours)[index], x, y, thumbnail))
    return found


def table_of(image: Tensor, tables: Palette) -> str:
    """The name of the colour that is nearest to that of the table's front edge."""
    front = image[:, -6:].flatten(1).median(1).values
    return min(tables, key=lambda name: float(front.dist(torch.tensor(tables[name]))))


def _paint(image: Tensor, colours: Palette) -> Tensor:
    """Each pixel's index in `colours`, or -1 for the dull colours of wall and table."""
    brightest, darkest = image.amax(0), image.amin(0)
    vivid = (brightest - darkest > 0.62 * brightest) & (brightest > 0.2)
    palette = torch.tensor(list(colours.values()))
    hues = F.normalize(palette - palette.amin(1, keepdim=True))
    return torch.where(vivid, torch.einsum("kc,chw->khw", hues, image - darkest).argmax(0), -1)
