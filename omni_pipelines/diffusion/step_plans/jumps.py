"""A jump takes the latents from a step that runs to the next one that does, as a weighted sum of recent tensors."""

from collections import deque
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class History(Generic[T]):
    """The terms of a jump. Stored plans have their weights in this order, so it must not change."""

    def __init__(self) -> None:
        self._latents: deque[T] = deque(maxlen=2)
        self._velocities: deque[T] = deque(maxlen=3)
        self._guidances: deque[T] = deque(maxlen=3)

    def add(self, latents: T, velocity: T, guidance: T | None) -> None:
        """`velocity` is the prompt's own. `guidance` is what guiding added to it, or None in an unguided step."""
        self._latents.appendleft(latents)
        self._velocities.appendleft(velocity)
        if guidance is not None:
            self._guidances.appendleft(guidance)

    @property
    def terms(self) -> list[T]:
        return [*self._latents, *self._velocities, *self._guidances]


def count_terms(is_guided: Sequence[bool]) -> list[int]:
    """For each jump of a plan whose steps are guided like this."""
    history: History[int] = History()
    counts = []
    for guided in is_guided:
        history.add(0, 0, 0 if guided else None)
        counts.append(len(history.terms))
    return counts


def weighted_sum(terms: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total.add_(term, alpha=weight)
    return total
