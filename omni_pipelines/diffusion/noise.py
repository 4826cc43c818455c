"""The random numbers of a call."""

from collections.abc import Sequence

import torch
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from omni_models.runtime.ranks import Ranks
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.requests import Request


class Noise:
    """A call's random numbers. Without a `generator`, each sample has its own, so it is the same in any batch."""

    def __init__(self, request: Request, device: torch.device, ranks: Ranks | None) -> None:
        self.batch, self.device = request.batch, device
        self.generator = request.generator
        self.seeds: Sequence[int | None] = [None] * request.batch  # None where no seed would give the sample again
        if request.generator is None:
            seeds = _seeds_of(request, ranks)
            self.generator = [torch.Generator().manual_seed(seed) for seed in seeds]
            if request.latents is None:
                self.seeds = seeds

    def draw(self, shape: Sequence[int], given: Tensor | None = None, name: str = "latents") -> Tensor:
        """Float32 [batch, *shape]: the caller's tensor if there is one, and otherwise fresh noise."""
        full_shape = (self.batch, *shape)
        if given is None:
            return randn_tensor(full_shape, self.generator, self.device, torch.float32)
        return checked_latents(given, full_shape, name).to(self.device, torch.float32)


def checked_latents(given: Tensor, shape: Sequence[int], name: str) -> Tensor:
    if given.shape != tuple(shape):
        raise ArgumentError(
            "`{}` should have the shape {} for this call (got {}).", name, list(shape), list(given.shape)
        )
    return given


def random_seed(ranks: Ranks | None) -> int:
    """The processes of a parallel call all get the same one."""
    seed = int(torch.randint(2**31, ()))
    return seed if ranks is None else int(ranks.broadcast([seed])[0])


def _seeds_of(request: Request, ranks: Ranks | None) -> list[int]:
    if isinstance(request.seed, list):
        return request.seed
    first = random_seed(ranks) if request.seed is None else request.seed
    return list(range(first, first + request.batch))
