"""The size of a call's work, which each mode works out for the memory estimate."""

from typing import NamedTuple


class Workload(NamedTuple):
    width: int
    height: int
    frames: int = 1  # that are denoised at once
    samples: int = 1
    vision_segments: int = 1  # Transfer has one more for each control.
    branches: int = 2
