"""What a step callback can see and change of the call that it belongs to."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class Steering:
    """A run writes the last three and reads the first two. A callback reaches them as attributes of the pipeline."""

    guidance_scale: float | None = None
    interrupt: bool = False
    num_timesteps: int | None = None
    current_timestep: Tensor | None = None
    scheduler: Any = None  # the run's own
