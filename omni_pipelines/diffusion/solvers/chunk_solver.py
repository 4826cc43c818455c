"""The sampler of the causal checkpoints, for one chunk of frames."""

from collections.abc import Sequence

import torch
from torch import Tensor

from omni_kernels.transfer import send


class ChunkSolver:
    """Each step predicts the clean latents, and noises them again to the next level.

    Every draw has a seed of its own, which NVIDIA's formula derives from the world's seed and the chunk's first frame.
    So a world has no generator to copy or roll back, and a fork draws what a replay would.
    """

    def __init__(self, sigmas: Sequence[float], seed: int, first_frame: int) -> None:
        self._levels = [*sigmas, 0.0]
        self.sigmas = torch.tensor(self._levels, device="cpu")
        self.timesteps = 1000 * self.sigmas[:-1]
        self._seed, self._first_frame = seed, first_frame
        self._steps_taken = 0

    def first_noise(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return _noise(self._seed + self._first_frame, shape, device)

    def step(self, velocity: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool = False) -> tuple[Tensor]:
        sigma, next_sigma = self._levels[self._steps_taken : self._steps_taken + 2]
        self._steps_taken += 1
        denoised = sample - sigma * velocity
        if not next_sigma:
            return (denoised,)
        seed = self._seed + 1_000_003 * self._first_frame + 9176 * self._steps_taken
        return (torch.lerp(denoised, _noise(seed, sample.shape, sample.device), next_sigma),)


def _noise(seed: int, shape: Sequence[int], device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(seed % 2**64)
    return send(torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu"), device)
