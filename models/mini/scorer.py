"""Compares an image or a video with the scene that it should show. `mini-judge`'s code finds the solids."""

from functools import cache

import torch
from torch import Tensor

from mini.scenes import COLOURS, SIZE, Scene
from mini.write_judge import thumbnails
from omni_pipelines.judging.mini import detection

_shapes = cache(thumbnails)


def look(image: Tensor) -> list[detection.Detection]:
    """The solids in an image ([3, height, width] in 0..1), from left to right."""
    return detection.detect(image, COLOURS, _shapes())


def locate(image: Tensor) -> tuple[float, float]:
    """The x and y of an image's one solid. They are NaN if it has none, or several."""
    centres = [(blob.x, blob.y) for blob in detection.blobs(image, COLOURS)]
    return centres[0] if len(centres) == 1 else (torch.nan, torch.nan)


def shows(image: Tensor, scene: Scene) -> bool:
    """Whether it has the scene's solids, each of the right colour and shape in the right place, and no others."""
    wanted = [(solid.colour, solid.shape, solid.place) for solid in sorted(scene.solids, key=lambda solid: solid.x)]
    return [(seen.colour, seen.shape, seen.place) for seen in look(image)] == wanted


def follows(frames: Tensor, scene: Scene, motion: str) -> bool:
    """Whether the scene's one solid is in every frame, never steps back, and travels a quarter of the image."""
    (solid,), detections = scene.solids, [look(frame) for frame in frames]
    if any([(seen.colour, seen.shape) for seen in frame] != [(solid.colour, solid.shape)] for frame in detections):
        return False
    steps = torch.tensor([seen.x for (seen,) in detections]).diff() * (1 if motion == "right" else -1)
    return bool(steps.min() >= 0 and steps.sum() >= SIZE / 4)
