"""One segment on its way from noise, with a scheduler of its own."""

from typing import Any, NamedTuple

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.diffusion.schedulers.schedule import accepts


class Source(NamedTuple):
    """Clean latents that a segment redraws."""

    latents: Tensor
    is_redrawn: Tensor | None = None  # [batch, 1, 1, height, width]. Everything else ends as it is in `latents`.


class Track:
    """The given frames and unused channels are put back after each step, so they never drift."""

    def __init__(self, segment: Segment, scheduler: SchedulerMixin, generator: Any, source: Source | None) -> None:
        self.latents = segment.latents
        self.scheduler = scheduler
        self._start = segment.latents
        self._source = source
        self._is_free = _free_mask(segment)
        self._step_options = {"generator": generator} if accepts(scheduler.step, "generator") else {}
        self._last_step: tuple[Tensor, Tensor] | None = None  # the latents that it started from, and its velocity

    def skip_to(self, step: int, sigma: float) -> None:
        """Starts part of the way down the schedule, from the source under that much of the noise."""
        self.scheduler.set_begin_index(step)
        if self._source is not None:
            self.latents = self._with_given(torch.lerp(self._source.latents, self.latents, sigma))

    def step(self, velocity: Tensor, timestep: Tensor, sigma: float) -> None:
        if self._source is not None and self._source.is_redrawn is not None:
            # What is kept heads straight for the source, so under any scheduler it has the noise of its step.
            velocity = torch.where(self._source.is_redrawn, velocity, (self.latents - self._source.latents) / sigma)
        stepped = self.scheduler.step(velocity, timestep, self.latents, return_dict=False, **self._step_options)[0]
        self._last_step = (self.latents, velocity)
        self.latents = self._with_given(stepped)

    def denoised(self, sigma: float) -> Tensor:
        """The last step's estimate of the clean latents."""
        if self._last_step is None:
            return self.latents
        noisy, velocity = self._last_step
        return self._with_given(noisy - sigma * velocity)

    def _with_given(self, latents: Tensor) -> Tensor:
        return latents if self._is_free is None else torch.where(self._is_free, latents, self._start)


def _free_mask(segment: Segment) -> Tensor | None:
    """[channels, frames, 1, 1]: what denoising may change. None if that is everything."""
    if not (segment.clean_frames or segment.used_channels):
        return None
    channels, frames = segment.latents.shape[1:3]
    mask = segment.latents.new_zeros(channels, frames, 1, 1, dtype=torch.bool)
    for noisy_frames in segment.noisy_runs:
        mask[: segment.used_channels, noisy_frames] = True
    return mask
