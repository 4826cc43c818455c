"""A step plan as data, and the calls that it suits."""

from typing import Annotated, Any, Literal, Self

from diffusers import SchedulerMixin
from pydantic import Field, model_validator

from omni_pipelines.diffusion.solvers.schedule import require_replaceable
from omni_pipelines.diffusion.step_plans.jumps import count_terms
from omni_pipelines.spec.arguments import Arguments, Index, Real, shown
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import require_within
from omni_pipelines.spec.requests import Request

# The arguments that decide the schedule, the guidance and what is denoised.
_PLANNED = (
    *("recipe", "num_inference_steps", "flow_shift", "sigmas", "strength"),
    *("guidance_scale", "guidance_interval", "normalize_cfg", "control_guidance", "control_guidance_interval"),
    *("enable_sound", "mode"),
)
_ADVICE = "Fit another, or render without it."


class Jump(Arguments):
    step: Index  # of the schedule, from the first one that the call would run
    sigma: Real  # that step's noise level
    guided: bool
    weights: dict[Literal["vision", "audio", "action"], list[Real]]


class StepPlan(Arguments):
    mode: str
    model: str | None  # for people to read
    model_digest: str | None
    scheduler: str
    settings: dict[str, Any]
    jumps: Annotated[list[Jump], Field(min_length=1)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if unknown := self.settings.keys() - set(_PLANNED):
            raise ArgumentError("{} is not a setting of a step plan", shown(min(unknown)))
        require_within("plan_steps", len(self.jumps), "The step plan")
        steps = [jump.step for jump in self.jumps]
        if steps[0] != 0 or steps != sorted(set(steps)):
            raise ArgumentError("The steps of `jumps` should rise from 0")

        for jump, count in zip(self.jumps, count_terms([jump.guided for jump in self.jumps]), strict=True):
            if {kind: len(weights) for kind, weights in jump.weights.items()} != dict.fromkeys(self.kinds, count):
                raise ArgumentError("The jump from step {} should have {} weights of each kind", jump.step, count)
        return self

    @property
    def kinds(self) -> list[str]:
        """Of the latents that it has weights for."""
        return list(self.jumps[0].weights)

    def weights_for(self, kind: Any) -> list[list[float]]:
        if kind not in self.kinds:
            raise ArgumentError("The step plan in `step_cache` was fitted without making {}. {}", kind, _ADVICE)
        return [jump.weights[kind] for jump in self.jumps]

    def require_mode(self, mode: str) -> None:
        if mode != self.mode:
            raise ArgumentError("The step plan in `step_cache` is for {}, not for {}. {}", self.mode, mode, _ADVICE)

    def require_model(self, digest: str | None, scheduler: SchedulerMixin) -> None:
        if digest != self.model_digest:
            fitted = "The step plan in `step_cache` was fitted on the weights of {}, and these are others. {}"
            raise ArgumentError(fitted, shown(self.model), _ADVICE)
        if (name := type(scheduler).__name__) != self.scheduler:
            fitted = "The step plan in `step_cache` stands in for {}, but the scheduler is {}. {}"
            raise ArgumentError(fitted, shown(self.scheduler), name, _ADVICE)
        require_replaceable(scheduler)

    def require_settings(self, request: Request) -> None:
        asked = planned_settings(request)
        for name in _PLANNED:
            if asked.get(name) != self.settings.get(name):
                fitted = f"with {shown(self.settings[name])}" if name in self.settings else "without it"
                message = "`{}` is {}, but the step plan in `step_cache` was fitted {}."
                raise ArgumentError(message, name, shown(getattr(request, name, None)), fitted)

    def require_sigmas(self, sigmas: list[float]) -> None:
        """`sigmas` has the noise level of each step of the call's own schedule."""
        if any(jump.step >= len(sigmas) or abs(jump.sigma - sigmas[jump.step]) > 1e-4 for jump in self.jumps):
            raise ArgumentError("The step plan in `step_cache` was fitted for other noise levels. {}", _ADVICE)


def planned_settings(request: Request) -> dict[str, Any]:
    """As JSON holds them. Those that are off are left out."""
    settings = request.model_dump(mode="json", include=set(_PLANNED), exclude_none=True)
    return {name: value for name, value in settings.items() if value is not False}
