"""What the denoising loop asks of a step cache."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

import omni_kernels as kernels
from omni_models import Branch, Cosmos3VFMTransformer


class Step(NamedTuple):
    number: int  # from 0
    total: int
    sigma: float
    timestep: Tensor  # [1], on the device


class Predictor:
    """Computes every pass in full; step caches extend it. One serves one run of the loop, and holds its history."""

    def __init__(self, model: Cosmos3VFMTransformer) -> None:
        self.model = model
        self.skipped = 0  # passes: one sample under one branch at one step

    def __call__(self, branches: Sequence[Branch], step: Step) -> list[list[Tensor | None]]:
        return self.model(branches, step.timestep, fp8_products=self.uses_fp8(step))

    def uses_fp8(self, step: Step) -> bool:
        allowed = self.model.spec.allows_fp8_products(step.number, step.total)
        return allowed and kernels.has_fp8_products(step.timestep.device)
