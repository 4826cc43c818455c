"""UniPC (arXiv 2302.04867) for flow matching, with its coefficients worked out on the host.

diffusers sends each noise level to the device and solves a 2×2 system there, so every step waits for it.
"""

from typing import Any

import numpy as np
from diffusers import SchedulerMixin, UniPCMultistepScheduler
from torch import Tensor

_PUBLISHED = {
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "predict_x0": True,
    "solver_order": 2,
    "solver_type": "bh2",
}


class HostUniPC(UniPCMultistepScheduler):
    """Replaces the two updates alone. The noise levels, the history and the choice of order stay diffusers'."""

    @staticmethod
    def stands_in_for(scheduler: SchedulerMixin) -> bool:
        is_stock = type(scheduler) is UniPCMultistepScheduler and not scheduler.solver_p
        return is_stock and all(scheduler.config[name] == value for name, value in _PUBLISHED.items())

    def set_timesteps(self, num_inference_steps: int | None = None, sigmas: Any = None, **options: Any) -> None:
        super().set_timesteps(num_inference_steps, sigmas=sigmas, **options)
        self._levels = self.sigmas.double().numpy()
        with np.errstate(divide="ignore"):
            self._log_snr = np.log1p(-self._levels) - np.log(self._levels)

    def multistep_uni_p_bh_update(self, model_output: Tensor, *, sample: Tensor, order: int) -> Tensor:
        return self._advance(sample, self.step_index, order, None)

    def multistep_uni_c_bh_update(
        self, this_model_output: Tensor, *, last_sample: Tensor, this_sample: Tensor, order: int
    ) -> Tensor:
        return self._advance(last_sample, self.step_index - 1, order, this_model_output)

    def _advance(self, x: Tensor, at: int, order: int, arrived: Tensor | None) -> Tensor:
        """From level `at` to the next. To correct a step, `arrived` is the clean latent predicted at its end."""
        earlier, latest = self.model_outputs
        sigma, span = self._levels[at + 1], self._log_snr[at + 1] - self._log_snr[at]
        share = -np.expm1(-span)
        back, forward = (0.5, 0.0) if arrived is None else (0.0, 0.5)  # the weights of the two slopes
        if order == 2:
            where = (self._log_snr[at - 1] - self._log_snr[at]) / span  # of the earlier prediction, in spans
            if arrived is not None:
                mean = 1 / share - 1 / span
                back = (mean - (1 / share - 2 * mean / span)) / (1 - where)
                forward = mean - back
            estimate = latest.lerp(earlier, float(back / where))
        else:
            estimate = latest
        if arrived is not None:
            estimate = estimate.add(arrived - latest, alpha=float(forward))
        return (x * float(sigma / self._levels[at])).add_(estimate, alpha=float((1 - sigma) * share))
