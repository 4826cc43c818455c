"""The latents and the solver of one segment of a request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from omni_models.cosmos3.inputs import Segment
from omni_pipelines.diffusion.solvers.schedule import accepts
from omni_pipelines.diffusion.solvers.unipc import HostUniPC, step_together


class Source(NamedTuple):
    """Clean latents that a segment redraws."""

    latents: Tensor
    is_redrawn: Tensor | None = None  # [batch, 1, 1, height, width]. Everything else ends as it is in `latents`.


class SegmentState:
    """The conditioning frames and unused channels are put back after each step, so they never drift."""

    def __init__(self, segment: Segment, solver: SchedulerMixin, generator: Any, source: Source | None) -> None:
        self.kind = segment.kind
        self.is_denoised = bool(segment.noisy_runs)
        self.latents = segment.latents
        self.solver = solver
        self.velocity: Tensor | None = None  # of the current step, or None if every frame is clean
        self._unguided: Tensor | None = None  # the prompt's own velocity, if the current step is guided
        self.solved: Tensor | None = None  # the solver's result, if `solve_together` has computed it
        self._start = segment.latents
        self._last_step: tuple[Tensor, Tensor, float] | None = None  # its starting latents, velocity and sigma
        self._source = source
        self._is_free = _free_mask(segment)
        self._step_options = {"generator": generator} if accepts(solver.step, "generator") else {}

    @property
    def solves_with_others(self) -> bool:
        return isinstance(self.solver, HostUniPC)

    def skip_to(self, step: int, sigma: float) -> None:
        """Starts part of the way down the schedule, from the source under that much of the noise."""
        self.solver.set_begin_index(step)
        if self._source is not None:
            self.latents = self._with_conditioning(torch.lerp(self._source.latents, self.latents, sigma))

    def set_velocity(self, velocity: Tensor | None, unguided: Tensor | None, sigma: float) -> None:
        self._unguided = None if unguided is velocity else unguided
        if velocity is not None and self._source is not None and self._source.is_redrawn is not None:
            # What is kept heads straight for the source, so under any solver it has the noise of its step.
            velocity = torch.where(self._source.is_redrawn, velocity, (self.latents - self._source.latents) / sigma)
        self.velocity = velocity

    def advance(self, timestep: Tensor, sigma: float) -> None:
        if self.velocity is None:
            return
        solved = self._solve(timestep) if self.solved is None else self.solved
        self.solved = None
        self._last_step = (self.latents, self.velocity, sigma)
        self.latents = self._with_conditioning(solved)

    def _solve(self, timestep: Tensor) -> Tensor:
        return self.solver.step(self.velocity, timestep, self.latents, return_dict=False, **self._step_options)[0]

    def predictions(self) -> tuple[Tensor, Tensor | None]:
        """The prompt's own velocity in the current step, and what guidance added to it, if anything."""
        assert self.velocity is not None
        if self._unguided is None:
            return self.velocity, None
        return self._unguided, self.velocity - self._unguided

    @property
    def previous_latents(self) -> Tensor:
        assert self._last_step is not None
        return self._last_step[0]

    def free_part(self, values: Tensor) -> Tensor:
        """With zeros wherever the latents are given."""
        if self._source is not None and self._source.is_redrawn is not None:
            values = values * self._source.is_redrawn
        return values if self._is_free is None else values * self._is_free

    def denoised(self) -> Tensor:
        """The last step's estimate of the clean latents. Any thread may ask for it."""
        if self._last_step is None:
            return self.latents
        noisy, velocity, sigma = self._last_step
        return self._with_conditioning(noisy - sigma * velocity)

    def _with_conditioning(self, latents: Tensor) -> Tensor:
        return latents if self._is_free is None else torch.where(self._is_free, latents, self._start)


def solve_together(segments: Sequence[SegmentState]) -> None:
    """Does the default solver's arithmetic for all of these at once. Another solver steps in `advance`."""
    moving = [segment for segment in segments if segment.solves_with_others and segment.velocity is not None]
    if not moving:
        return
    results = step_together([(segment.solver, segment.velocity, segment.latents) for segment in moving])
    for segment, solved in zip(moving, results, strict=True):
        segment.solved = solved


def _free_mask(segment: Segment) -> Tensor | None:
    """[channels, frames, 1, 1]: what denoising may change. None if that is everything."""
    if not (segment.clean_frames or segment.used_channels):
        return None
    channels, frames = segment.latents.shape[1:3]
    mask = segment.latents.new_zeros(channels, frames, 1, 1, dtype=torch.bool)
    for noisy_frames in segment.noisy_runs:
        mask[: segment.used_channels, noisy_frames] = True
    return mask
