"""Chooses the steps of a plan and fits the weights of its jumps. It needs only Gram matrices, of any diffusion model.

`choose_steps` needs only the exact runs. The plan then runs once on the same samples, all of them in step, and
`fit_jump` fits each jump on the latents that the plan itself has reached. So a jump also learns to undo the errors of
those before it, which weights that are fitted on the exact latents would amplify.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_pipelines.diffusion.step_plans.jumps import History

_RIDGE = 1e-6  # As if each term had noise of a thousandth of its size. That keeps weights small enough for bfloat16.
_REWEIGHTINGS = 4
_FINAL_WEIGHT = 0.3  # of the error in the result, beside the mean error on the way to it


class KeptStep(NamedTuple):
    step: int
    guided: bool


Steps = tuple[KeptStep, ...]


def fit_jump(grams: Tensor) -> list[float]:
    """`grams` is [samples, terms + 1, terms + 1], of the jump's terms and then the latents that it should reach.

    Samples are reweighted by their inverse error, so that one which has gone another way does not set the weights.
    """
    by_sample = grams.numpy()
    weights = _least_squares(by_sample.mean(0))
    for _ in range(_REWEIGHTINGS):
        residual = np.append(weights, -1)
        errors = np.sqrt(np.maximum(residual @ by_sample @ residual, 1e-14))
        weights = _least_squares(np.average(by_sample, 0, weights=1 / errors))
    return weights.tolist()


def choose_steps(grams: Sequence[Tensor], guided_passes: Sequence[int], budget: int) -> Steps:
    """The steps to run in at most `budget` passes.

    It starts from more steps than it can afford, drops the pass that costs the least, and improves the rest.

    Args:
        grams: Those of the exact runs' traces, for each kind of latents.
        guided_passes: For each step of the exact run, the passes that guidance adds to the prompt's own.
    """
    total = len(guided_passes)
    means = [gram.mean(0).numpy() for gram in grams]

    def passes(steps: Steps) -> int:
        return sum(1 + guided * guided_passes[step] for step, guided in steps)

    def is_possible(steps: Steps) -> bool:
        numbers = [step for step, _ in steps]
        is_ordered = numbers[:1] == [0] and all(before < after for before, after in pairwise([*numbers, total]))
        return is_ordered and all(guided_passes[step] for step, guided in steps if guided)

    @cache
    def cost(steps: Steps) -> float:
        return sum(_cost(mean, steps, total) for mean in means) if is_possible(steps) else np.inf

    def improves(new: Steps, old: Steps) -> bool:
        return cost(new) < cost(old) and passes(new) <= passes(old)

    affordable = budget * total / (total + sum(guided_passes))
    evenly = np.linspace(0, total - 1, min(total, round(1.5 * affordable) + 1)).round().astype(int).tolist()
    steps = tuple(KeptStep(step, guided_passes[step] > 0) for step in evenly)
    while passes(steps) > budget:
        steps = min(_with_one_less(steps), key=cost)
        while better := [other for other in _neighbours(steps) if improves(other, steps)]:
            steps = min(better, key=cost)
    return steps


def _with_one_less(steps: Steps) -> Iterator[Steps]:
    """Each without one step, or without that step's guidance."""
    for index, (step, guided) in enumerate(steps):
        rest = (KeptStep(step, guided=False),) if guided else ()
        yield steps[:index] + rest + steps[index + 1 :]


def _neighbours(steps: Steps) -> Iterator[Steps]:
    """Each with one step moved by one, or with the guidance of two steps in a row swapped."""
    for index, (step, guided) in enumerate(steps):
        for moved in (step - 1, step + 1):
            yield (*steps[:index], KeptStep(moved, guided), *steps[index + 1 :])
    for index, (first, second) in enumerate(pairwise(steps)):
        swapped = KeptStep(first.step, second.guided), KeptStep(second.step, first.guided)
        yield steps[:index] + swapped + steps[index + 2 :]


def _cost(gram: np.ndarray, steps: Steps, total: int) -> float:
    """Simulates a plan, as if the model always gave the exact run's predictions.

    Every tensor is then a mix of the exact run's, and is held as the coefficients of that mix. In truth an error in the
    latents misleads the model for as long as the next jump lasts, so that is the weight of each error on the way.
    """
    latents, velocities, guidances = np.split(np.eye(len(gram)), [total + 1, 2 * total + 1])
    ends = [step for step, _ in steps[1:]] + [total]
    history: History[np.ndarray] = History()
    reached = latents[0]
    errors = []
    for (step, guided), end in zip(steps, ends, strict=True):
        history.add(reached, velocities[step], guidances[step] if guided else None)
        mixes = np.array([*history.terms, latents[end]])
        own_gram = mixes @ gram @ mixes.T
        weights = _least_squares(own_gram)
        reached = weights @ mixes[:-1]
        residual = np.append(weights, -1)
        errors.append(np.sqrt(max(residual @ own_gram @ residual, 0)))
    return np.dot(errors[:-1], np.diff(ends)) / total + _FINAL_WEIGHT * errors[-1]


def _least_squares(gram: np.ndarray) -> np.ndarray:
    """The weights with which the other vectors of a Gram matrix come nearest to its last one."""
    terms = gram[:-1, :-1]
    ridge = _RIDGE * terms.diagonal() + 1e-30  # A term may be all zeros.
    return np.linalg.solve(terms + np.diag(ridge), gram[:-1, -1])
