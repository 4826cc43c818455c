"""Asks the library's planner about a command's calls before any weights are downloaded.

`device_map="auto"` would find a way for each call by itself. Asking first lets a command fail early, load only what its
largest call leaves room for, and go from float32 to bfloat16.
"""

import warnings
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import torch

from omni_pipelines import DoesNotFitError, Estimator, Loading, Way, Workload
from omni_pipelines.judging.loading import REASONER

Call = tuple[str, dict[str, Any]]  # a mode and its arguments


def fitted(model: str, calls: Iterable[Call], options: dict[str, Any], *, strict: bool) -> dict[str, Any]:
    """`options` are those of `from_pretrained`, with one device in `max_memory`."""
    estimator = Estimator.of(model, options.get("revision"))
    ((name, cap),) = options["max_memory"].items()
    device = torch.device(name)
    workloads = _workloads(estimator, calls, strict=strict)
    dtype = options.get("torch_dtype", estimator.dtype)
    asked = Loading(dtype, low_memory=bool(options.get("low_memory")), quantize=options.get("quantize"))
    budget = estimator.budget(device, cap)

    loading, ways = fitting_ways(estimator, workloads, asked, budget, device)
    if loading.dtype != asked.dtype and "torch_dtype" in options:
        needed = max(estimator.fastest_way(workload, asked, budget, device).peak for workload, _ in workloads)
        raise DoesNotFitError(needed, budget, advice="It fits with --dtype bfloat16.")
    changes: dict[str, Any] = {"low_memory": any(way.streams_text for way in ways) or asked.low_memory}
    if loading.dtype != asked.dtype:
        changes["torch_dtype"] = loading.dtype
    return options | changes


def fitting_ways(
    estimator: Estimator,
    workloads: Collection[tuple[Workload, bool]],
    asked: Loading,
    budget: int,
    device: torch.device,
) -> tuple[Loading, list[Way]]:
    """A way for each workload, in bfloat16 if they do not all fit in float32."""
    try:
        return asked, [
            estimator.choose(workload, asked, budget, device, uses_reasoner=uses_reasoner)
            for workload, uses_reasoner in workloads
        ]
    except DoesNotFitError:
        if asked.dtype != torch.float32:
            raise
    return fitting_ways(estimator, workloads, replace(asked, dtype=torch.bfloat16), budget, device)


def _workloads(estimator: Estimator, calls: Iterable[Call], *, strict: bool) -> set[tuple[Workload, bool]]:
    """The sizes of the calls that can run, and whether each upsamples or judges with the model's own reasoner."""
    workloads = set()
    for mode, arguments in _distinct(calls):
        try:
            with warnings.catch_warnings(action=None if strict else "ignore"):
                workload = estimator.plan(mode, arguments).workload
        except (ValueError, OSError):
            if strict:
                raise
        else:
            upsamples = arguments.get("upsample") is True and not estimator.checkpoint.defaults.upsampler
            workloads.add((workload, upsamples or arguments.get("judge") == REASONER))
    return workloads


def _distinct(calls: Iterable[Call]) -> Iterable[Call]:
    """One of each group of calls that differ only in their prompts and seeds, as most of a large batch's do."""
    groups = {}
    for mode, arguments in calls:
        settings = {name: value for name, value in arguments.items() if name not in ("prompt", "seed")}
        groups[mode, repr(settings)] = mode, arguments
    return groups.values()
