"""One request between noise and its final latents. Modes differ only in the segments and branches that they give it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.runtime.thread_state import thread_state
from omni_pipelines.diffusion.guidance import GuidanceBranch, Velocities, guided, renormalize_cfg
from omni_pipelines.diffusion.guider_state import GuiderState
from omni_pipelines.diffusion.noise import checked_latents
from omni_pipelines.diffusion.segment_state import SegmentState
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.base import LayerStepCache, Step, StepCache
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.requests import Request

OnStep = Callable[[int, Tensor, dict[str, Tensor]], Any]  # takes the step's number, its timestep and the tensors


@dataclass(eq=False, kw_only=True)
class DenoiseState:
    """The engine takes it through `prepare_step`, a forward pass, `guide`, the solver and `finish_step`.

    Then its caller runs `call_back`. Only one thread at a time touches it.
    """

    request: Request
    model: Cosmos3VFMTransformer  # with this call's adapters
    main: Branch  # of the prompts
    guidance: Sequence[GuidanceBranch]  # to steer away from, in the order in which they apply. The text's is last.
    segments: Sequence[SegmentState]  # one for each segment of `main`
    step_cache: StepCache | None
    cached_text: Cosmos3StateAdapter | None  # None if `main` has a window, whose pages hold its text
    steering: Steering
    stats: Stats
    on_step: OnStep | None  # the user's callback, with its pipeline argument filled in
    on_progress: Callable[[], object] = lambda: None

    steps_taken: int = field(default=0, init=False)
    error: Exception | None = field(default=None, init=False)  # from a step that another caller drove
    step: Step = field(init=False)  # the next one
    is_due: list[bool] = field(init=False)  # for each of its rows: whether the step cache wants it computed

    def __post_init__(self) -> None:
        # Controls are vision segments too, and come first. Callbacks see the last one, which is the result.
        last_vision = max(index for index, segment in enumerate(self.main.segments) if segment.kind == "vision")
        self.target = self.segments[last_vision]
        solver, device = self.target.solver, self.target.latents.device

        skipped = self.request.skipped_steps * getattr(solver, "order", 1)
        steps = self._steps_to_run(range(skipped, len(solver.timesteps)))
        timesteps = solver.timesteps[steps]
        self.times: list[float] = timesteps.tolist()
        self._timesteps: Sequence[Tensor] = timesteps.unbind()
        self._device_timesteps = send(timesteps.float(), device).split(1)
        self._sigmas: list[float] = solver.sigmas[steps].tolist()
        if skipped:
            for segment in self.segments:
                segment.skip_to(skipped, self._sigmas[0])

        self._scales: dict[int, float] = {}  # of the guidance branches in the current step, by their index
        guider = self.request.guider
        self._guider = None if guider is None else GuiderState(guider, self.main, self.guidance[-1].branch)
        self._rows_skipped = 0
        self._device = device
        self._thread_state = thread_state(device)
        self.steering.scheduler = solver
        self.steering.segments = self.segments
        self.steering.num_timesteps = len(self.times)

    def _steps_to_run(self, schedule: range) -> Sequence[int]:
        return schedule

    @property
    def done(self) -> bool:
        return self.steps_taken == len(self.times) or self.steering.interrupt

    @property
    def has_callback(self) -> bool:
        """The processes of a parallel call meet after each step, since any of them may have one."""
        return self.on_step is not None or self.model.ranks is not None

    @property
    def latents(self) -> list[Tensor]:
        return [segment.latents for segment in self.segments]

    @property
    def batch_key(self) -> Hashable:
        """Everything besides its rows that decides what the next forward pass computes. None if it has to be alone."""
        if self.model.ranks is not None or isinstance(self.step_cache, LayerStepCache):
            return None
        if self.main.control_weights:  # They would slow the attention of the others.
            return None
        adapters = None if self.request.lora is None else frozenset(self.request.lora.items())
        pool = self.main.window and id(self.main.window.pool)
        return adapters, self.step.quantized_matmuls, self._thread_state, pool

    def notice_cancel(self) -> bool:
        """Whether the call was cancelled while its step was queued. That becomes its error."""
        try:
            self.request.stop_if_cancelled()
        except InterruptedError as error:
            self.error = error
        return self.error is not None

    def prepare_step(self) -> None:
        self.request.stop_if_cancelled()
        number, total = self.steps_taken, len(self.times)
        self._scales = self._active_scales()
        active = {0: self.main} | {index: self.guidance[index - 1].branch for index in self._scales}
        active |= self._guider_branches()
        branches = {index: _at_latents(branch, self.latents) for index, branch in active.items()}
        if self.cached_text is not None:
            self.cached_text.restore_new(branches)  # only now, so that a branch that is never active costs nothing

        is_clean = self.main.window is not None and self.main.window.is_clean  # Its K/V is read for long, like text's.
        is_quantized = not is_clean and self.model.quantizes_step(number, total, self._device)
        timestep = self._device_timesteps[number]
        self.step = Step(list(branches.values()), number, total, self._sigmas[number], timestep, is_quantized)
        self.is_due = self.step_cache.rows_to_compute(self.step) if self.step_cache else [True] * self.step.rows
        row_tokens = [self.model.tokens_per_row(branch) for branch in self.step.branches for _ in range(branch.batch)]
        self.tokens = sum(tokens for tokens, is_due in zip(row_tokens, self.is_due, strict=True) if is_due)

    def _active_scales(self) -> dict[int, float]:
        return self._scales_at(self.times[self.steps_taken])

    def _scales_at(self, timestep: float) -> dict[int, float]:
        """The main branch has index 0, and the guidance branches follow."""
        scales = {}
        for index, branch in enumerate(self.guidance, 1):
            scale = self.steering.guidance_scale if branch.scale is None else branch.scale
            if scale is None:  # A guider takes its place.
                continue
            if scale != 1 and self.request.rules.within(branch.interval, timestep):
                if scale < 1 and branch.require_safe is not None:
                    branch.require_safe()
                scales[index] = float(scale)
        return scales

    def _guider_branches(self) -> dict[int, Branch]:
        """The text's branch keeps its index, and the one that skips layers has the next."""
        if self._guider is None:
            return {}
        number = self.steps_taken
        is_active = self.request.rules.within(self.guidance[-1].interval, self.times[number])
        branches = self._guider.start_step(number, len(self.times), self._timesteps[number], is_active=is_active)
        return {len(self.guidance) + bool(branch.skipped_layers): branch for branch in branches}

    def guide(self, velocities: Sequence[Velocities]) -> None:
        """Combines the velocities of the step's branches into one for each segment. This advances a guider."""
        main, *others = velocities
        scales = list(self._scales.values())
        result = guided(main, others[: len(scales)], scales)
        if self._guider is not None:
            result = self._guider.guide(main, result, others[len(scales) :])
        has_text_guidance = len(self.guidance) in self._scales
        if self.request.normalize_cfg and has_text_guidance:
            result = renormalize_cfg(result, guided(main, others[:-1], scales[:-1]), self.main.segments)
        for segment, velocity, unguided in zip(self.segments, result, main, strict=True):
            segment.set_velocity(velocity, unguided, self.step.sigma)

    def finish_step(self, *, was_shared: bool) -> None:
        timestep = self._timesteps[self.steps_taken]
        for segment in self.segments:
            segment.advance(timestep, self.step.sigma)
        self.steering.current_timestep = timestep
        self.steering.denoised = self.target.denoised
        self.steps_taken += 1
        self._count_work(was_shared=was_shared)
        self.on_progress()

    def _count_work(self, *, was_shared: bool) -> None:
        stats = self.stats
        skipped = self.step_cache.skipped - self._rows_skipped if self.step_cache else 0
        self._rows_skipped += skipped
        stats.steps += 1
        stats.steps_shared += was_shared and any(self.is_due)
        stats.passes_run += self.step.rows - skipped
        stats.passes_skipped += skipped

        if self.cached_text is None:
            return
        computed = self.cached_text.capture_new()
        read = sum(sum(branch.cache.cached_kv.lengths) for branch in self.step.branches if branch.cache.cached_kv)
        stats.text_tokens_computed += computed
        stats.text_tokens_reused += read - computed

    def call_back(self) -> None:
        """Shows the step that was just taken to the user's callback, which may replace the latents."""
        if self.on_step is None:
            return
        number, target = self.steps_taken - 1, self.target
        names = self.request.callback_on_step_end_tensor_inputs
        names = getattr(self.request.callback_on_step_end, "tensor_inputs", names)  # diffusers' callback classes
        tensors = {name: target.denoised() if name == "denoised" else target.latents for name in names}
        before = _identity(target.latents)
        returned = self.on_step(number, self._timesteps[number], tensors)
        if returned is not None and not isinstance(returned, dict):
            raise TypeError(f"`callback_on_step_end` should return a dict or None (got {type(returned).__name__}).")
        if returned and returned.get("latents") is not None:
            latents = checked_latents(returned["latents"], target.latents.shape, "callback_on_step_end's latents")
            target.latents = latents.to(target.latents.device, torch.float32)

        has_new_scale = self.steering.guidance_scale != self.request.guidance_scale
        if has_new_scale and not self.guidance:
            raise ArgumentError("`callback_on_step_end` cannot set `_guidance_scale`: this model has no guidance.")
        if has_new_scale or _identity(target.latents) != before:
            self.stats.note_unrecorded("callback_on_step_end")
        if self.steering.interrupt and self.steps_taken < len(self.times):
            self.stats.changes["stopped_after"] = self.stats.steps

    def require_finite(self) -> None:
        if not all(latents.isfinite().all() for latents in self.latents):
            message = Message(
                "Denoising gave NaN or infinite latents. If the dtype is float16, try bfloat16 or float32; "
                "otherwise check `latents`, `guidance_scale` and the checkpoint."
            )
            raise FloatingPointError(message)


def _identity(latents: Tensor) -> tuple[int, int]:
    """It changes if the tensor is replaced or written to."""
    return id(latents), 0 if latents.is_inference() else latents._version


def _at_latents(branch: Branch, latents: Sequence[Tensor]) -> Branch:
    """A guidance branch may have fewer segments than the main branch. They are then its last ones."""
    own_latents = latents[-len(branch.segments) :]
    segments = [replace(segment, latents=x) for segment, x in zip(branch.segments, own_latents, strict=True)]
    return replace(branch, segments=tuple(segments))
