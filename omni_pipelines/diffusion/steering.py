"""What a step callback can see and change of the call that it belongs to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from omni_pipelines.diffusion.segment_state import SegmentState


@dataclass
class Steering:
    """Denoising reads the first two and writes the rest. A callback reaches them as attributes of the pipeline."""

    guidance_scale: float | None = None
    interrupt: bool = False
    num_timesteps: int | None = None
    current_timestep: Tensor | None = None
    scheduler: Any = None  # the call's own solver
    segments: Sequence[SegmentState] = ()  # for fitting a step plan
    denoised: Callable[[], Tensor] | None = None  # gives the last step's estimate of the clean latents
