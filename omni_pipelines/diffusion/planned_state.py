"""A request that follows a step plan. All is decided beforehand, so its loop reads nothing from the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omni_pipelines.diffusion.segment_state import SegmentState
from omni_pipelines.diffusion.state import DenoiseState
from omni_pipelines.diffusion.step_plans.jumps import History, weighted_sum
from omni_pipelines.diffusion.step_plans.step_plan import StepPlan
from omni_pipelines.spec.errors import ArgumentError


class PlannedSegment(SegmentState):
    """It jumps in place of the solver, which only gives the schedule."""

    solves_with_others = False

    def follow(self, weights: Sequence[Sequence[float]], sigmas: Sequence[float]) -> None:
        """Takes each jump's weights, and the noise level at which it lands."""
        self.history: History[Tensor] = History()
        self._jumps = iter(zip(weights, sigmas, strict=True))

    def _solve(self, timestep: Tensor) -> Tensor:
        self.history.add(self.latents, *self.predictions())
        weights, self._landing_sigma = next(self._jumps)
        return self._landing(weights)

    def jump_again(self, weights: Sequence[float]) -> None:
        """Redoes the last jump with other weights."""
        self.latents = self._with_conditioning(self._landing(weights))

    def _landing(self, weights: Sequence[float]) -> Tensor:
        landed = weighted_sum(self.history.terms, weights)
        source = self._source
        if source is None or source.is_redrawn is None:
            return landed
        # A solver would take what is kept straight to the source, but fitted weights do so only roughly.
        return torch.where(source.is_redrawn, landed, torch.lerp(source.latents, self._start, self._landing_sigma))


@dataclass(eq=False, kw_only=True)
class PlannedState(DenoiseState):
    segments: Sequence[PlannedSegment]
    step_plan: StepPlan

    def __post_init__(self) -> None:
        super().__post_init__()
        landings = [*self._sigmas[1:], float(self.target.solver.sigmas[-1])]
        for segment in self.segments:
            if segment.is_denoised:
                segment.follow(self.step_plan.weights_for(segment.kind), landings)

    def _steps_to_run(self, schedule: range) -> Sequence[int]:
        solver = self.target.solver
        self.step_plan.require_sigmas(solver.sigmas[schedule].tolist())
        self._exact_times = solver.timesteps[schedule].tolist()
        return [schedule[jump.step] for jump in self.step_plan.jumps]

    def _active_scales(self) -> dict[int, float]:
        if self.steering.guidance_scale != self.request.guidance_scale:
            raise ArgumentError("A callback cannot change the guidance of the step plan in `step_cache`.")
        return super()._active_scales() if self.step_plan.jumps[self.steps_taken].guided else {}

    def _count_work(self, *, was_shared: bool) -> None:
        super()._count_work(was_shared=was_shared)
        bounds = [*(jump.step for jump in self.step_plan.jumps), None]
        covered = self._exact_times[bounds[self.steps_taken - 1] : bounds[self.steps_taken]]
        exact_branches = sum(1 + len(self._scales_at(timestep)) for timestep in covered)
        self.stats.passes_skipped += exact_branches * self.main.batch - self.step.rows
