"""Gives each call a scheduler of its own, set to the recipe's noise levels."""

import copy
import inspect
from typing import Any

import numpy as np
from diffusers import SchedulerMixin

from omni_pipelines.cosmos3.loop.stochastic_euler import StochasticEuler
from omni_pipelines.cosmos3.loop.unipc import HostUniPC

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


def start_scheduler(
    template: SchedulerMixin, steps: int, flow_shift: float | str, *, native_grid: bool
) -> SchedulerMixin:
    """The solver is the template's. The noise levels are too if `flow_shift` is "scheduler"."""
    smallest = 1 / template.config.num_train_timesteps
    first, last = (1 - smallest, 0) if native_grid else (1, smallest)
    grid = np.linspace(first, last, steps + 1)[:-1]
    kind: Any = next((kind for kind in _STAND_INS if kind.stands_in_for(template)), type(template))
    sigmas: Any
    if isinstance(flow_shift, str):
        scheduler = kind.from_config(template.config) if kind in _STAND_INS else copy.deepcopy(template)
        sigmas = distilled_sigmas(template) or (grid if native_grid else None)
    else:
        overrides = {key: value for key, value in _NO_RESPACING.items() if accepts(template.__init__, key)}
        scheduler = kind.from_config(template.config, **overrides)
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
        scheduler.set_begin_index(0)  # else it looks up its step by timestep, and with many steps those repeat
    return scheduler


def accepts(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters
