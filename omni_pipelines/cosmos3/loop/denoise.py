"""The one denoising loop. Modes differ only in the segments and guides that they bring to it."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import SchedulerMixin
from torch import Tensor

from omni_models import Branch, Segment
from omni_pipelines.caches.state_adapter import Cosmos3StateAdapter
from omni_pipelines.caches.steps import Step
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.call import Call
from omni_pipelines.cosmos3.loop.guidance import Guidance, Guide
from omni_pipelines.cosmos3.loop.lockstep import require_same_call, together
from omni_pipelines.cosmos3.loop.schedule import accepts


class _Track:
    """One segment on its way from noise. What was given is put back after each step, so it never drifts."""

    def __init__(self, segment: Segment, scheduler: SchedulerMixin, generator: Any) -> None:
        self.start = self.latents = segment.latents
        self.scheduler = scheduler
        self.options = {"generator": generator} if accepts(scheduler.step, "generator") else {}
        self.free: Tensor | None = None
        self._last: tuple[Tensor, Tensor] | None = None  # the latents that the last step left from, and its velocity
        if segment.clean_frames or segment.used_channels:
            self.free = self.start.new_zeros(*self.start.shape[1:3], 1, 1, dtype=torch.bool)
            for run in segment.noisy_runs:
                self.free[: segment.used_channels, run] = True

    def step(self, velocity: Tensor, timestep: Tensor) -> None:
        stepped = self.scheduler.step(velocity, timestep, self.latents, return_dict=False, **self.options)[0]
        self._last, self.latents = (self.latents, velocity), self._with_given(stepped)

    def denoised(self, sigma: float) -> Tensor:
        """Where the last step's velocity points."""
        return self.latents if self._last is None else self._with_given(self._last[0] - sigma * self._last[1])

    def _with_given(self, latents: Tensor) -> Tensor:
        return latents if self.free is None else torch.where(self.free, latents, self.start)


def denoise(call: Call[Request], main: Branch, guides: Sequence[Guide]) -> list[Tensor]:
    """Step the main branch's segments from their starting latents to clean ones. Guides apply in their order."""
    pipeline = call.pipeline
    tracks = [_Track(segment, call.new_scheduler(), call.generator) for segment in main.segments]
    picture = [track for track, segment in zip(tracks, main.segments, strict=True) if segment.kind == "vision"][-1]
    timesteps = picture.scheduler.timesteps
    on_device = timesteps.to(call.device, torch.float32)
    times, sigmas = timesteps.tolist(), picture.scheduler.sigmas.tolist()
    pipeline.scheduler, pipeline._num_timesteps = picture.scheduler, len(timesteps)
    require_same_call(call, [main, *(guide.branch for guide in guides)], times)

    state = Cosmos3StateAdapter.open(pipeline.sessions, call.request.session, pipeline.transformer, call.device)
    with call.timed("denoise"), state as adapter, pipeline.progress_bar(total=len(timesteps)) as progress:
        guidance = Guidance(call, main, guides, adapter)
        for step, timestep in enumerate(timesteps):
            if pipeline.interrupt:
                break
            pipeline._current_timestep = timestep
            where = Step(step, len(timesteps), sigmas[step], on_device[step, None])
            velocities = guidance.velocities([track.latents for track in tracks], where, times[step])
            for track, velocity in zip(tracks, velocities, strict=True):
                if velocity is not None:
                    track.step(velocity, timestep)
            with together(call):
                picture.latents = _run_callback(call, where, timestep, picture)
            progress.update()
        if not all(track.latents.isfinite().all() for track in tracks):
            raise FloatingPointError(
                "Denoising gave NaN or infinite latents. If the dtype is float16, try bfloat16 or float32; "
                "otherwise check `latents`, `guidance_scale` and the checkpoint."
            )
    return [track.latents for track in tracks]


def _run_callback(call: Call[Request], step: Step, timestep: Tensor, picture: _Track) -> Tensor:
    callback, latents = call.request.callback_on_step_end, picture.latents
    if callback is None:
        return latents
    names = getattr(callback, "tensor_inputs", call.request.callback_on_step_end_tensor_inputs)
    tensors = {name: picture.denoised(step.sigma) if name == "denoised" else latents for name in names}
    returned = callback(call.pipeline, step.number, timestep, tensors)
    if returned is not None and not isinstance(returned, dict):
        raise TypeError(f"`callback_on_step_end` should return a dict or None (got {type(returned).__name__}).")
    return call.noise(latents.shape[1:], (returned or {}).get("latents", latents), "callback_on_step_end's latents")
