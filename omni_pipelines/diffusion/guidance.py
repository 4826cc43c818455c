"""Classifier-free guidance: which branches a step needs, and how their velocities combine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch, Segment

Velocities = list[Tensor | None]  # one for each segment of a branch, or None for a segment that is all clean


@dataclass(frozen=True)
class GuidanceBranch:
    """A branch to steer away from. Its segments are the last ones of the main branch."""

    branch: Branch
    interval: tuple[float, float] | None  # the timesteps at which it applies, or None for all
    scale: float | None = None  # None follows `guidance_scale`, which a callback may change.
    require_safe: Callable[[], None] | None = None  # for a scale below 1, which steers towards the branch


def renormalize_cfg(guided: Velocities, unguided: Velocities, segments: Sequence[Segment]) -> Velocities:
    """Scales each sample's velocity down to the length that it had before guidance, over all segments together."""

    def lengths(velocities: Velocities) -> Tensor:
        pairs = zip(velocities, segments, strict=True)
        used = [velocity[:, : segment.used_channels] for velocity, segment in pairs if velocity is not None]
        return torch.stack([part.square().flatten(1).sum(1) for part in used]).sum(0).sqrt()

    factor = (lengths(unguided) / (lengths(guided) + 1e-8)).clamp(max=1).view(-1, 1, 1, 1, 1)
    return [None if velocity is None else velocity * factor for velocity in guided]


def guided(main: Velocities, guides: Sequence[Velocities], scales: Sequence[float]) -> Velocities:
    """Applies each guide to the result of those before it."""
    result = list(main)
    for guide, scale in zip(guides, scales, strict=True):
        for index, away in enumerate(guide, len(main) - len(guide)):
            towards = result[index]
            if away is not None and towards is not None:
                result[index] = torch.lerp(away, towards, scale)
    return result
