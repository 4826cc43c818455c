"""What a run asks of a step cache."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from omni_models.cosmos3.inputs import Branch
from omni_models.cosmos3.stack_input import StackInput
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer

Stack = Callable[[StackInput], Tensor]


class Tower(Protocol):
    """The engine's stand-in for the transformer's `_gen_stack`. It queues the rows, and blocks until they are computed.

    With `own_stack`, that function runs in place of `_gen_stack` when the turn comes, and nothing shares the pass.
    """

    def __call__(self, inputs: StackInput, own_stack: Stack | None = None, /) -> Tensor: ...


class Step(NamedTuple):
    number: int  # from 0
    total: int
    sigma: float
    timestep: Tensor  # [1], on the device


class Predictor:
    """Computes every row of every step. A step cache extends it, and keeps the history of its one run."""

    def __init__(self, model: Cosmos3VFMTransformer) -> None:
        self.model = model
        self.skipped = 0  # rows so far. A row is one sample under one branch.

    def __call__(self, branches: Sequence[Branch], step: Step, tower: Tower) -> list[list[Tensor | None]]:
        return self.model(branches, step.timestep, stack=tower, quantized_matmuls=self.is_quantized(step))

    def is_quantized(self, step: Step) -> bool:
        return self.model.quantizes_step(step.number, step.total, step.timestep.device)
