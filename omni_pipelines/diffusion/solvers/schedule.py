"""Gives each segment a solver of its own, set to the recipe's noise levels."""

import copy
import inspect
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from diffusers import SchedulerMixin

from omni_pipelines.diffusion.solvers.stochastic_euler import StochasticEuler
from omni_pipelines.diffusion.solvers.unipc import HostUniPC
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.requests import Request

_STAND_INS = (HostUniPC, StochasticEuler)  # for the stock schedulers whose steps would wait for the GPU

# With these, a scheduler takes the sigmas it is given as they are.
_NO_RESPACING = {
    "flow_shift": 1.0,
    "shift": 1.0,
    "shift_terminal": None,
    "use_beta_sigmas": False,
    "use_dynamic_shifting": False,
    "use_exponential_sigmas": False,
    "use_karras_sigmas": False,
}


def distilled_sigmas(scheduler: SchedulerMixin) -> list[float] | None:
    return (scheduler.config.get("fixed_step_sampler_config") or {}).get("t_list")


def solver_for(request: Request, checkpoint: Checkpoint, template: SchedulerMixin) -> SchedulerMixin:
    if request.rules.native_grid:
        native_grid = checkpoint.uses_native_schedule or request.flow_shift != "scheduler"
    else:  # diffusers follows the checkpoint's flag, except in transfer.
        native_grid = checkpoint.uses_native_schedule and request.kind != "transfer"
    return start_scheduler(
        template, request.num_inference_steps, request.flow_shift, native_grid=native_grid, levels=request.sigmas
    )


def start_scheduler(
    template: SchedulerMixin,
    steps: int,
    flow_shift: float | str,
    *,
    native_grid: bool,
    levels: Sequence[float] | None = None,
) -> SchedulerMixin:
    """A new scheduler with the template's solver. It has its noise levels too if `flow_shift` is "scheduler".

    `levels` take the place of the even grid that is shifted.
    """
    _require_flow_matching(template)
    smallest = 1 / template.config.num_train_timesteps
    first, last = (1 - smallest, 0) if native_grid else (1, smallest)
    grid = np.linspace(first, last, steps + 1)[:-1] if levels is None else np.array(levels)
    stand_in: Any = next((kind for kind in _STAND_INS if kind.stands_in_for(template)), None)

    sigmas: Any
    if isinstance(flow_shift, str):
        scheduler = _configured(stand_in, template) if stand_in else copy.deepcopy(template)
        sigmas = distilled_sigmas(template)
        if levels is not None:
            scheduler, sigmas = _without_respacing(scheduler), grid
        elif not sigmas:
            sigmas = grid if native_grid and accepts(scheduler.set_timesteps, "sigmas") else None
    else:
        scheduler = _configured(stand_in or type(template), template, **_NO_RESPACING)
        sigmas = flow_shift * grid / (1 + (flow_shift - 1) * grid)

    if sigmas is None:
        scheduler.set_timesteps(steps)
    elif accepts(scheduler.set_timesteps, "sigmas"):
        scheduler.set_timesteps(steps, sigmas=sigmas)
    else:
        raise ValueError(
            f"{type(template).__name__} cannot be given noise levels. Pass flow_shift='scheduler' to use its own, "
            "or use UniPCMultistepScheduler or FlowMatchEulerDiscreteScheduler."
        )
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)  # Otherwise it finds its step by timestep, and with many steps those repeat.
    return scheduler


def _without_respacing(scheduler: SchedulerMixin) -> SchedulerMixin:
    """It keeps its own shift. Karras' spacing and its kin would replace the levels that it is given."""
    spacings = {key: False for key in _NO_RESPACING if key.endswith("_sigmas")}
    return _configured(type(scheduler), scheduler, **spacings)


def _configured(kind: type[SchedulerMixin], template: SchedulerMixin, **overrides: Any) -> SchedulerMixin:
    """`kind.from_config`, without its inspection of every compatible scheduler, which each call would pay for."""
    config = {**template.config, **overrides}
    return kind(**{key: value for key, value in config.items() if accepts(kind.__init__, key)})


def _require_flow_matching(scheduler: SchedulerMixin) -> None:
    """Cosmos3 predicts the velocity of a flow. Any other solver would take that for noise."""
    name, config = type(scheduler).__name__, scheduler.config
    can_switch = accepts(scheduler.__init__, "use_flow_sigmas")
    is_switched = can_switch and config.use_flow_sigmas and config.prediction_type == "flow_prediction"
    if is_switched or "FlowMatch" in name or not accepts(scheduler.__init__, "prediction_type"):
        return
    remedy = "Use UniPCMultistepScheduler or FlowMatchEulerDiscreteScheduler"
    if can_switch:
        remedy = "Make it with prediction_type='flow_prediction' and use_flow_sigmas=True"
    raise ValueError(f"Cosmos3 needs a scheduler for flow matching, and this {name} is none. {remedy}.")


def require_replaceable(scheduler: SchedulerMixin) -> None:
    """A step plan stands in for a solver that takes one forward pass a step and adds no noise."""
    config = scheduler.config
    if distilled_sigmas(scheduler):
        raise ValueError("A distilled checkpoint takes a few fixed steps, which leaves nothing to plan.")
    is_stochastic = config.get("stochastic_sampling") or str(config.get("algorithm_type")).startswith("sde")
    if is_stochastic or getattr(scheduler, "order", 1) != 1:
        name = type(scheduler).__name__
        raise ValueError(f"A step plan cannot stand in for this {name}, which adds noise or takes two passes a step.")


def accepts(function: Any, argument: str) -> bool:
    return argument in _parameters_of(getattr(function, "__func__", function))


@lru_cache(maxsize=64)
def _parameters_of(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
