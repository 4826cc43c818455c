"""The one denoising loop. Modes differ only in the segments and guides that they bring to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from omni_models import Branch, Segment
from omni_pipelines.cosmos3.call import Call
from omni_pipelines.cosmos3.requests import Request
from omni_pipelines.cosmos3.schedule import accepts


@dataclass(frozen=True)
class Guide:
    """A branch to steer away from. Its segments are the last ones of the main branch."""

    branch: Branch
    interval: tuple[float, float] | None
    scale: float | None = None  # None follows `guidance_scale`, which a callback may change


class _Track:
    """One segment on its way from noise. What was given is put back after each step, so it never drifts."""

    def __init__(self, segment: Segment, scheduler: SchedulerMixin, generator: Any) -> None:
        self.start = self.latents = segment.latents
        self.scheduler = scheduler
        self.options = {"generator": generator} if accepts(scheduler.step, "generator") else {}
        self.free: Tensor | None = None
        if segment.clean_frames or segment.used_channels:
            self.free = self.start.new_zeros(*self.start.shape[1:3], 1, 1, dtype=torch.bool)
            for run in segment.noisy_runs:
                self.free[: segment.used_channels, run] = True

    def step(self, velocity: Tensor, timestep: Tensor) -> None:
        stepped = self.scheduler.step(velocity, timestep, self.latents, return_dict=False, **self.options)[0]
        self.latents = stepped if self.free is None else torch.where(self.free, stepped, self.start)


def denoise(call: Call[Request], main: Branch, guides: Sequence[Guide]) -> list[Tensor]:
    """Step the main branch's segments from their starting latents to clean ones. Guides apply in their order."""
    pipeline = call.pipeline
    tracks = [_Track(segment, call.new_scheduler(), call.generator) for segment in main.segments]
    picture = [track for track, segment in zip(tracks, main.segments, strict=True) if segment.kind == "vision"][-1]
    timesteps = picture.scheduler.timesteps
    on_device = timesteps.to(call.device, torch.float32)
    pipeline.scheduler, pipeline._num_timesteps = picture.scheduler, len(timesteps)

    with call.timed("denoise"), pipeline.progress_bar(total=len(timesteps)) as progress:
        for step, timestep in enumerate(timesteps):
            if pipeline.interrupt:
                break
            pipeline._current_timestep = timestep
            velocities = _guided_velocities(
                call, main, _active(call, guides, float(timestep)), tracks, on_device[step, None]
            )
            for track, velocity in zip(tracks, velocities, strict=True):
                if velocity is not None:
                    track.step(velocity, timestep)
            picture.latents = _run_callback(call, step, timestep, picture.latents)
            progress.update()
        if not all(track.latents.isfinite().all() for track in tracks):
            raise FloatingPointError(
                "Denoising gave NaN or infinite latents. If the dtype is float16, try bfloat16 or float32; "
                "otherwise check `latents`, `guidance_scale` and the checkpoint."
            )
    return [track.latents for track in tracks]


def _active(call: Call[Request], guides: Sequence[Guide], timestep: float) -> list[tuple[Branch, float]]:
    scaled = [(guide, call.pipeline.guidance_scale if guide.scale is None else guide.scale) for guide in guides]
    return [
        (guide.branch, float(scale))
        for guide, scale in scaled
        if scale != 1 and call.recipe.within(guide.interval, timestep)
    ]


def _guided_velocities(
    call: Call[Request], main: Branch, guides: list[tuple[Branch, float]], tracks: list[_Track], timestep: Tensor
) -> list[Tensor | None]:
    branches = []
    for branch in (main, *(branch for branch, _ in guides)):
        pairs = zip(branch.segments, tracks[-len(branch.segments) :], strict=True)
        branches.append(replace(branch, segments=tuple(replace(old, latents=track.latents) for old, track in pairs)))
    velocities, *others = call.pipeline.transformer(branches, timestep)
    call.count_step(branches)
    for other, (_, scale) in zip(others, guides, strict=True):
        for index in range(-len(other), 0):
            if other[index] is not None:
                velocities[index] = torch.lerp(other[index], velocities[index], scale)
    return velocities


def _run_callback(call: Call[Request], step: int, timestep: Tensor, latents: Tensor) -> Tensor:
    callback, names = call.request.callback_on_step_end, call.request.callback_on_step_end_tensor_inputs
    if callback is None:
        return latents
    returned = callback(
        call.pipeline, step, timestep, dict.fromkeys(getattr(callback, "tensor_inputs", names), latents)
    )
    if returned is not None and not isinstance(returned, dict):
        raise TypeError(f"`callback_on_step_end` should return a dict or None (got {type(returned).__name__}).")
    return call.noise(latents.shape[1:], (returned or {}).get("latents", latents), "callback_on_step_end's latents")
