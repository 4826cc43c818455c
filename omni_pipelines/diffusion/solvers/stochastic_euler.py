"""The distilled checkpoints' sampler. diffusers' own makes every step wait while its fresh noise goes to the GPU."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from omni_kernels.transfer import send


class StochasticEuler(FlowMatchEulerDiscreteScheduler):
    """Replaces the update alone. The noise levels, and the noise that a seed gives, stay diffusers'."""

    @staticmethod
    def stands_in_for(scheduler: SchedulerMixin) -> bool:
        return type(scheduler) is FlowMatchEulerDiscreteScheduler and scheduler.config.stochastic_sampling

    def step(
        self,
        velocity: Tensor,
        timestep: Tensor,
        sample: Tensor,
        generator: torch.Generator | list[torch.Generator],
        return_dict: bool = False,
    ) -> tuple[Tensor]:
        if self.step_index is None:
            self._init_step_index(timestep)
        sigma, next_sigma = self.sigmas[self.step_index : self.step_index + 2]
        self._step_index += 1

        first_generator = generator[0] if isinstance(generator, list) else generator
        noise = randn_tensor(sample.shape, generator, first_generator.device, sample.dtype)
        denoised = sample - sigma * velocity
        return ((1 - next_sigma) * denoised + next_sigma * send(noise, sample.device),)
