"""UniPC (arXiv 2302.04867) for flow matching, with its coefficients worked out on the host.

diffusers sends each noise level to the device and solves a 2×2 system there, so every step waits for it. Here each
update is a chain of lerps, which torch runs for the latents of many requests at once, whatever their shapes and steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import SchedulerMixin, UniPCMultistepScheduler
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from torch import Tensor

_PUBLISHED = {
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "predict_x0": True,
    "solver_order": 2,
    "solver_type": "bh2",
    "thresholding": False,
}


class _Lerps(NamedTuple):
    """An update from one noise level to the next. It starts at the latest prediction of the clean latents."""

    to_earlier: float  # towards the prediction before that
    to_arrived: float  # for the corrector, towards the prediction that was made at the end of the step
    from_sample: float  # from the noisy latents to that estimate


class HostUniPC(UniPCMultistepScheduler):
    """The noise levels and the names of the state are diffusers', so a callback finds what it expects."""

    @staticmethod
    def stands_in_for(scheduler: SchedulerMixin) -> bool:
        is_stock = type(scheduler) is UniPCMultistepScheduler and not scheduler.solver_p
        return is_stock and all(scheduler.config[name] == value for name, value in _PUBLISHED.items())

    def set_timesteps(self, num_inference_steps: int | None = None, sigmas: Any = None, **options: Any) -> None:
        super().set_timesteps(num_inference_steps, sigmas=sigmas, **options)
        self._levels = self.sigmas.double().numpy()
        with np.errstate(divide="ignore"):
            self._log_snr = np.log1p(-self._levels) - np.log(self._levels)

    def set_begin_index(self, begin_index: int = 0) -> None:
        super().set_begin_index(begin_index)
        self._step_index = begin_index

    def step(self, velocity: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool = True) -> Any:
        (solved,) = step_together([(self, velocity, sample)])
        return SchedulerOutput(solved) if return_dict else (solved,)

    def _corrects(self) -> bool:
        return self.last_sample is not None and self._step_index - 1 not in self.disable_corrector

    def _next_order(self) -> int:
        is_last = self.config["lower_order_final"] and self._step_index == len(self._levels) - 2
        return 1 if is_last or self.last_sample is None else 2

    def _lerps(self, at: int, order: int, *, is_corrector: bool) -> _Lerps:
        """For the step from noise level `at`."""
        span = self._log_snr[at + 1] - self._log_snr[at]  # the paper's h
        # The weights of two slopes: back to the earlier prediction, and forward to the one that has arrived.
        back, forward = (0.0, 0.5) if is_corrector else (0.5, 0.0)
        to_earlier = 0.0
        if order == 2:
            where = (self._log_snr[at - 1] - self._log_snr[at]) / span  # the earlier prediction's offset, in spans
            if is_corrector:
                share = -np.expm1(-span)
                mean = 1 / share - 1 / span
                back = (mean - (1 / share - 2 * mean / span)) / (1 - where)
                forward = mean - back
            to_earlier = back / where / (1 - forward)
        return _Lerps(float(to_earlier), float(forward), float(1 - self._levels[at + 1] / self._levels[at]))


def step_together(steps: Sequence[tuple[HostUniPC, Any, Tensor]]) -> Sequence[Tensor]:
    """The next latents for each solver, velocity and sample. No solver changes unless all of them have succeeded."""
    solvers, velocities, samples = (list(column) for column in zip(*steps, strict=True))
    noise = torch._foreach_mul(velocities, [float(solver._levels[solver._step_index]) for solver in solvers])
    predictions = torch._foreach_sub(samples, noise)  # of the clean latents

    # The corrector redoes the last step, now that the prediction at its end is known.
    if due := [index for index, solver in enumerate(solvers) if solver._corrects()]:
        corrected = _correct([solvers[index] for index in due], [predictions[index] for index in due])
        for index, sample in zip(due, corrected, strict=True):
            samples[index] = sample
    solved = _predict(solvers, samples, predictions)

    for solver, sample, prediction in zip(solvers, samples, predictions, strict=True):
        solver.this_order = solver._next_order()
        solver.model_outputs = [_latest(solver, otherwise=prediction), prediction]
        solver.last_sample = sample
        solver._step_index += 1
    return solved


def _correct(solvers: list[HostUniPC], arrived: list[Tensor]) -> Sequence[Tensor]:
    lerps = [solver._lerps(solver._step_index - 1, solver.this_order, is_corrector=True) for solver in solvers]
    to_earlier, to_arrived, from_sample = zip(*lerps, strict=True)
    earlier, latest = zip(*(solver.model_outputs for solver in solvers), strict=True)
    estimates = torch._foreach_lerp(latest, earlier, to_earlier)
    estimates = torch._foreach_lerp(estimates, arrived, to_arrived)
    return torch._foreach_lerp([solver.last_sample for solver in solvers], estimates, from_sample)


def _predict(solvers: list[HostUniPC], samples: list[Tensor], latest: Sequence[Tensor]) -> Sequence[Tensor]:
    lerps = [solver._lerps(solver._step_index, solver._next_order(), is_corrector=False) for solver in solvers]
    to_earlier, _, from_sample = zip(*lerps, strict=True)
    earlier = [_latest(solver, otherwise=prediction) for solver, prediction in zip(solvers, latest, strict=True)]
    estimates = torch._foreach_lerp(list(latest), earlier, to_earlier)
    return torch._foreach_lerp(samples, estimates, from_sample)


def _latest(solver: HostUniPC, *, otherwise: Tensor) -> Tensor:
    """The last step's prediction. In the first step there is none, and its stand-in gets no weight."""
    return otherwise if solver.last_sample is None else solver.model_outputs[-1]
