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
MIN_TABLE = 0.97  # the share of the table that has to be of one finish
_THUMBNAIL = 32
_TABLE_TOP = 58  # the first row that is clear of the wall
_DEEPEST_SHADOW = 0.45
_TOLERANCE = 0.08  # in RGB, from 0 to 1

Palette = Mapping[str, Sequence[float]]  # RGB in 0..1, by name


def place_of(x: float) -> str:
    return PLACES[(x >= 48) + (x > 80)]


class Blob(NamedTuple):
    colour: str
    x: float  # the centre of its bounding box
    y: float
    thumbnail: Tensor  # [outline and shading, 32, 32]


@dataclass(frozen=True)
class Detection:
    colour: str
    shape: str | None  # None if it is like no solid
    x: float
    y: float
    overlap: float  # of its outline with that of the nearest shape

    @property
    def place(self) -> str:
        return place_of(self.x)


def detect(image: Tensor, colours: Palette, shapes: Mapping[str, Tensor]) -> list[Detection]:
    """The solids in an image ([3, height, width] in 0..1), from left to right.

    Args:
        shapes: For each shape, the stacked thumbnails of its poses.
    """
    poses = [(shape, thumbnail) for shape, thumbnails in shapes.items() for thumbnail in thumbnails]
    detections = []
    for colour, x, y, thumbnail in blobs(image, colours):
        shape, model = min(poses, key=lambda pose: float((pose[1] - thumbnail).square().sum()))
        overlap = float(torch.minimum(model[0], thumbnail[0]).sum() / torch.maximum(model[0], thumbnail[0]).sum())
        detections.append(Detection(colour, shape if overlap >= MIN_OVERLAP else None, x, y, overlap))
    return detections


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


def table_of(image: Tensor, colours: Palette, tables: Palette) -> tuple[str, float]:
    """The finish that most of the table's pixels have, and their share. One step often smears two together."""
    is_near_a_solid = F.max_pool2d((_paint(image, colours) >= 0)[None].float(), 7, stride=1, padding=3)[0] > 0
    pixels = image[:, _TABLE_TOP:][:, ~is_near_a_solid[_TABLE_TOP:]].T  # [pixels, 3]
    finishes = torch.tensor(list(tables.values()))
    light = (pixels @ finishes.T / finishes.square().sum(1)).clamp(_DEEPEST_SHADOW, 1.1)  # [pixels, finishes]
    errors = (pixels[:, None] - light[..., None] * finishes).norm(dim=2)
    counts = (errors < _TOLERANCE).sum(0)
    return list(tables)[int(counts.argmax())], int(counts.max()) / max(len(pixels), 1)


def _paint(image: Tensor, colours: Palette) -> Tensor:
    """Each pixel's index in `colours`, or -1 for the dull colours of wall and table."""
    brightest, darkest = image.amax(0), image.amin(0)
    vivid = (brightest - darkest > 0.62 * brightest) & (brightest > 0.2)
    palette = torch.tensor(list(colours.values()))
    hues = F.normalize(palette - palette.amin(1, keepdim=True))
    return torch.where(vivid, torch.einsum("kc,chw->khw", hues, image - darkest).argmax(0), -1)
