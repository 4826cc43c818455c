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
    """Overrides only the predictor and corrector updates. Sigmas, history and choice of order come from diffusers."""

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
        """Steps from noise level `at` to the next.

        For the corrector, `arrived` is the clean latent predicted at the end of the step. For the predictor it is None.
        """
        earlier, latest = self.model_outputs
        sigma = self._levels[at + 1]
        span = self._log_snr[at + 1] - self._log_snr[at]  # the paper's h
        share = -np.expm1(-span)

        # The weights of two slopes: back to the earlier prediction, and forward to `arrived`.
        if arrived is None:
            back, forward = 0.5, 0.0
        else:
            back, forward = 0.0, 0.5
        if order == 2:
            where = (self._log_snr[at - 1] - self._log_snr[at]) / span  # the earlier prediction's offset, in spans
            if arrived is not None:
                mean = 1 / share - 1 / span
                back = (mean - (1 / share - 2 * mean / span)) / (1 - where)
                forward = mean - back
            estimate = latest.lerp(earlier, float(back / where))
        else:
            estimate = latest
        if arrived is not None:
            estimate = estimate.add(arrived - latest, alpha=float(forward))

        sample_weight = float(sigma / self._levels[at])
        estimate_weight = float((1 - sigma) * share)
        return (x * sample_weight).add_(estimate, alpha=estimate_weight)
