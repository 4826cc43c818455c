"""What fitting keeps of an exact run. Its size does not grow with the image or the video."""

import math
from functools import lru_cache
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.functional import pad

_SKETCH_SIZE = 4096


class Trace(TypedDict):
    """Of a run of N steps. The Gram matrix is of its N + 1 latents, then its N velocities, then its N guidances."""

    gram: Tensor  # [samples, 3N + 1, 3N + 1]
    latents: Tensor  # [samples, N + 1, sketch size]: where the jumps should land


class Tracer:
    def __init__(self) -> None:
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, latents: Tensor, velocity: Tensor, guidance: Tensor | None) -> None:
        guidance = torch.zeros_like(velocity) if guidance is None else guidance
        self._steps.append((sketch(latents), sketch(velocity), sketch(guidance)))

    def finish(self, final_latents: Tensor) -> Trace:
        starts, velocities, guidances = zip(*self._steps, strict=True)
        latents = [*starts, sketch(final_latents)]
        return Trace(gram=gram_of([*latents, *velocities, *guidances]), latents=torch.stack(latents, 1))


def sketch(values: Tensor) -> Tensor:
    """A count sketch of each sample, on the host. Its inner products estimate the mean products of the values."""
    flat = values.flatten(1)
    count = flat.shape[1]
    if count > _SKETCH_SIZE:
        signed = pad(flat * _signs(count).to(flat.device), (0, -count % _SKETCH_SIZE))
        flat = signed.unflatten(1, (-1, _SKETCH_SIZE)).sum(1)
    return flat.cpu() / math.sqrt(count)


def gram_of(sketches: list[Tensor]) -> Tensor:
    """[samples, sketches, sketches]. Neighbouring steps are nearly parallel, so float32 would not do."""
    stacked = torch.stack(sketches, 1).double()
    return stacked @ stacked.mT


@lru_cache(maxsize=3)  # for vision, audio and actions
def _signs(count: int) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), dtype=torch.int8)
    return 2 * bits - 1
