"""Times our jobs against those of peers."""

from collections.abc import Callable, Mapping
from itertools import product

import torch

from omni_pipelines.apps.comparison import Comparison, Work, relative_error, timed


def compare_all(
    ours: Mapping[str, Work], peers: Mapping[str, Work], repeats: int, before: Callable[[], None] = lambda: None
) -> dict[tuple[str, str], Comparison]:
    """Each of our jobs against each peer's, by their two names. Warm all of them up first.

    Every job runs once in each round, so that drift in the machine's speed affects all alike.
    """
    jobs = {**ours, **peers}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    errors: dict[tuple[str, str], list[float]] = {pair: [] for pair in product(ours, peers)}
    for _ in range(repeats):
        outputs = {}
        for name, job in jobs.items():
            before()
            outputs[name], elapsed = timed(job)
            seconds[name].append(elapsed)
        for name, peer in errors:
            errors[name, peer].append(relative_error(outputs[name], outputs[peer]))

    worst = {pair: float(torch.tensor(values).max()) for pair, values in errors.items()}  # This keeps a NaN.
    return {(name, peer): Comparison(seconds[name], seconds[peer], worst[name, peer], peer) for name, peer in worst}


def compare(ours: Work, theirs: Work, repeats: int, before: Callable[[], None] = lambda: None) -> Comparison:
    """`compare_all` for one job on each side."""
    return compare_all({"ours": ours}, {"diffusers": theirs}, repeats, before)["ours", "diffusers"]
