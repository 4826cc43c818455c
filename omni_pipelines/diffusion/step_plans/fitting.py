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
_REACH = 3  # A jump has terms from this many steps, so a change hardly affects those further away.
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
    runs = [_vectors_of(gram.mean(0).numpy()) for gram in grams]

    def passes(steps: Steps) -> int:
        return sum(1 + guided * guided_passes[step] for step, guided in steps)

    def is_possible(steps: Steps) -> bool:
        numbers = [step for step, _ in steps]
        is_ordered = numbers[:1] == [0] and all(before < after for before, after in pairwise([*numbers, total]))
        return is_ordered and all(guided_passes[step] for step, guided in steps if guided)

    @cache
    def cost(steps: Steps) -> float:
        return sum(_cost(run, steps, total) for run in runs) if is_possible(steps) else np.inf

    def improves(new: Steps, old: Steps) -> bool:
        return cost(new) < cost(old) and passes(new) <= passes(old)

    affordable = budget * total / (total + sum(guided_passes))
    evenly = np.linspace(0, total - 1, min(total, round(1.5 * affordable) + 1)).round().astype(int).tolist()
    steps = tuple(KeptStep(step, guided_passes[step] > 0) for step in evenly)
    unsettled = set(range(total))  # the steps that might gain from a move. Trying all each time would be too slow.
    while passes(steps) > budget:
        fewer = min(_with_one_less(steps), key=cost)
        steps, unsettled = fewer, unsettled | _near_the_change(steps, fewer)
        while better := {other: step for step, other in _moves(steps, unsettled) if improves(other, steps)}:
            best = min(better, key=cost)
            steps, unsettled = best, set(better.values()) | _near_the_change(steps, best)
        unsettled = set()
    return steps


def _with_one_less(steps: Steps) -> Iterator[Steps]:
    """Each without one step, or without that step's guidance."""
    for index, (step, guided) in enumerate(steps):
        rest = (KeptStep(step, guided=False),) if guided else ()
        yield steps[:index] + rest + steps[index + 1 :]


def _moves(steps: Steps, movable: set[int]) -> Iterator[tuple[int, Steps]]:
    """Each movable step, with the plans in which it has moved by one or has swapped its guidance with the next."""
    for index, (step, guided) in enumerate(steps):
        if step not in movable:
            continue
        for moved in (step - 1, step + 1):
            yield step, (*steps[:index], KeptStep(moved, guided), *steps[index + 1 :])
        for following in steps[index + 1 : index + 2]:
            swapped = KeptStep(step, following.guided), KeptStep(following.step, guided)
            yield step, steps[:index] + swapped + steps[index + 2 :]


def _near_the_change(old: Steps, new: Steps) -> set[int]:
    changed = next((index for index, kept in enumerate(new) if kept != old[index]), len(new))
    return {step for step, _ in new[max(0, changed - _REACH) : changed + _REACH + 1]}


def _vectors_of(gram: np.ndarray) -> np.ndarray:
    """Short vectors with these inner products, as rows. They stand for the tensors of the exact run."""
    values, directions = np.linalg.eigh(gram)
    return directions * np.sqrt(values.clip(0))


def _cost(run: np.ndarray, steps: Steps, total: int) -> float:
    """Simulates a plan, as if the model always gave the exact run's predictions.

    In truth an error in the latents misleads the model for as long as the next jump lasts, so that is the weight of
    each error on the way.
    """
    latents, velocities, guidances = np.split(run, [total + 1, 2 * total + 1])
    ends = [step for step, _ in steps[1:]] + [total]
    history: History[np.ndarray] = History()
    reached = latents[0]
    errors = []
    for (step, guided), end in zip(steps, ends, strict=True):
        history.add(reached, velocities[step], guidances[step] if guided else None)
        vectors = np.array([*history.terms, latents[end]])
        reached = _least_squares(vectors @ vectors.T) @ vectors[:-1]
        errors.append(np.linalg.norm(reached - latents[end]))
    return np.dot(errors[:-1], np.diff(ends)) / total + _FINAL_WEIGHT * errors[-1]


def _least_squares(gram: np.ndarray) -> np.ndarray:
    """The weights with which the other vectors of a Gram matrix come nearest to its last one."""
    terms = gram[:-1, :-1]
    ridge = _RIDGE * terms.diagonal() + 1e-30  # A term may be all zeros.
    return np.linalg.solve(terms + np.diag(ridge), gram[:-1, -1])
