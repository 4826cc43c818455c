"""What the engine asks of a step cache. Each request has its own, which keeps that request's history."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from omni_models.cosmos3.inputs import Branch


class Step(NamedTuple):
    """One request's input to a forward pass. A row is one sample under one branch."""

    branches: Sequence[Branch]
    number: int  # from 0
    total: int
    sigma: float
    timestep: Tensor  # [1], on the device
    quantized_matmuls: bool = False

    @property
    def rows(self) -> int:
        return sum(branch.batch for branch in self.branches)


class StepCache:
    """It decides before a forward pass which rows to skip, so the others can share that pass with other requests."""

    config: object  # Its repr has to be the same on every process of a parallel call.
    skipped = 0  # rows so far

    def rows_to_compute(self, step: Step) -> list[bool]:
        """Called once for each step. The rows are in the order of the branches, and within one of the samples."""
        return [True] * step.rows

    def fill_skipped(self, step: Step, inputs: list[Tensor], computed: list[Tensor]) -> list[Tensor]:
        """The layer stack's output for every row, from its input for every row and its output for those computed.

        If the forward pass fails afterwards, this is called again for the same step.
        """
        return computed


class LayerStepCache(StepCache):
    """It decides between two layers whether to skip, so it runs the forward pass itself, for its request alone."""

    def forward(self, step: Step) -> list[list[Tensor | None]]:
        raise NotImplementedError
