"""Packs the steps of a batch of requests into one forward pass, and hands each request its velocities."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from torch import Tensor

from omni_models.cosmos3.stack_input import StackInput
from omni_models.layers.tensors import join
from omni_pipelines.diffusion.guidance import Velocities
from omni_pipelines.diffusion.state import DenoiseState
from omni_pipelines.diffusion.step_caches.base import LayerStepCache


def forward(batch: Sequence[DenoiseState]) -> list[list[Velocities]]:
    """For each request, the velocities of each of its branches."""
    first = batch[0]
    if isinstance(first.step_cache, LayerStepCache):  # Such a request is always alone.
        return [first.step_cache.forward(first.step)]

    branches = [branch for state in batch for branch in state.step.branches]
    timesteps = first.step.timestep
    if len(batch) > 1:
        timesteps = join([state.step.timestep.expand(state.step.rows) for state in batch])
    stack = partial(_skipping_stack, batch) if any(state.step_cache for state in batch) else None
    velocities = iter(first.model(branches, timesteps, stack=stack, quantized_matmuls=first.step.quantized_matmuls))
    return [list(islice(velocities, len(state.step.branches))) for state in batch]


def _skipping_stack(batch: Sequence[DenoiseState], inputs: StackInput) -> Tensor:
    """The layer stack on the rows that are due. Each request's step cache fills in those that it skips."""
    is_due = [due for state in batch for due in state.is_due]
    computed: list[Tensor] = []
    if any(is_due):
        selected = inputs.select(is_due)
        computed += selected.per_row(batch[0].model._gen_stack(selected))

    embedded = iter(inputs.per_row(inputs.hidden_states))
    results = iter(computed)
    outputs: list[Tensor] = []
    for state in batch:
        own_inputs = list(islice(embedded, state.step.rows))
        own_results = list(islice(results, sum(state.is_due)))
        if state.step_cache is not None:
            own_results = state.step_cache.fill_skipped(state.step, own_inputs, own_results)
        outputs += own_results
    return join(outputs)
