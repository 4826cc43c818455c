"""What the runs of one call have in common. Most calls have one run; a long transfer has one for each chunk."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import SchedulerMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from omni_models.runtime.memory import is_out_of_memory
from omni_models.runtime.ranks import Ranks
from omni_pipelines.diffusion.stats import Stats
from omni_pipelines.diffusion.steering import Steering
from omni_pipelines.diffusion.step_caches.choices import Choice
from omni_pipelines.spec.requests import Request

OnStep = Callable[[int, Tensor, dict[str, Tensor]], Any]  # takes the step's number, its timestep and the tensors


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
        raise ValueError(f"`{name}` should have the shape {list(shape)} for this call (got {list(given.shape)}).")
    return given


def _seeds_of(request: Request, ranks: Ranks | None) -> list[int]:
    if isinstance(request.seed, list):
        return request.seed
    first = request.seed
    if first is None:
        first = int(torch.randint(2**31, ()))
        if ranks is not None:
            first = int(ranks.first_ranks([first])[0])
    return list(range(first, first + request.batch))


@dataclass(frozen=True, kw_only=True)
class Sampling:
    noise: Noise
    new_scheduler: Callable[[], SchedulerMixin]
    step_cache: Choice | None
    steering: Steering
    on_step: OnStep | None  # the user's callback, with its pipeline argument filled in
    progress_bar: Callable[..., Any]
    stats: Stats

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds the block's seconds to the statistics, and names the phase if memory runs out in it."""
        started = time.perf_counter()
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                error.add_note(f"Out of memory in the phase {phase!r}. Try a smaller size or batch, or `low_memory`.")
            raise
        if self.noise.device.type == "cuda":
            torch.cuda.current_stream(self.noise.device).synchronize()
        self.stats.seconds[phase] = self.stats.seconds.get(phase, 0.0) + time.perf_counter() - started
