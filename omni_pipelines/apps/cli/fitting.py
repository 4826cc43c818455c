"""Applies the memory plan to a command's options, and tells the user what was chosen or what would fit."""

import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from omni_pipelines import Estimator, Loading, Workload
from omni_pipelines.judging.loading import REASONER
from omni_pipelines.spec.limits import gib


def fitted(
    model: str, calls: Iterable[tuple[str, dict[str, Any]]], options: dict[str, Any], *, strict: bool
) -> dict[str, Any]:
    estimator = Estimator.of(model, options.get("revision"))
    workloads = _workloads(estimator, calls, strict=strict)
    if not workloads:
        return options

    def need(loading: Loading) -> int:
        footprints = (
            estimator.footprint(workload, loading, tiled=True, uses_reasoner=uses_reasoner)
            for workload, uses_reasoner in workloads
        )
        return max(footprint.total for footprint in footprints)

    device = torch.device(options["device_map"])
    free = Estimator.free_bytes(device)
    dtype = options.get("torch_dtype", estimator.dtype)
    asked = Loading(dtype, low_memory=bool(options.get("low_memory")), quantize=options.get("quantize"))
    ways = estimator.ways_to_load(asked, may_change_dtype="torch_dtype" not in options)
    chosen = next((way for way in ways if need(way) <= free), None)
    if chosen is None:
        advice = _advice(estimator, need, asked, device)
        raise MemoryError(f"{model} needs about {gib(need(ways[-1]))} on {device}, where {gib(free)} is free. {advice}")

    how = f"on {device} in {str(chosen.dtype).removeprefix('torch.')}"
    if chosen.low_memory:
        how += ", streaming the text tower"
    print(f"omni: running {how}: it needs about {gib(need(chosen))}, and {gib(free)} is free", file=sys.stderr)
    changes: dict[str, Any] = {"low_memory": chosen.low_memory}
    if chosen.dtype != asked.dtype:
        changes["torch_dtype"] = chosen.dtype
    return options | changes


def _workloads(
    estimator: Estimator, calls: Iterable[tuple[str, dict[str, Any]]], *, strict: bool
) -> set[tuple[Workload, bool]]:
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
            workloads.add((workload, arguments.get("upsample") is True or arguments.get("judge") == REASONER))
    return workloads


def _distinct(calls: Iterable[tuple[str, dict[str, Any]]]) -> Iterable[tuple[str, dict[str, Any]]]:
    """One of each group of calls that differ only in their prompts and seeds, as most of a large batch's do."""
    groups = {}
    for mode, arguments in calls:
        settings = {name: value for name, value in arguments.items() if name not in ("prompt", "seed")}
        groups[mode, repr(settings)] = mode, arguments
    return groups.values()


def _advice(estimator: Estimator, need: Callable[[Loading], int], asked: Loading, device: torch.device) -> str:
    lean = Loading(torch.bfloat16, low_memory=True, quantize=asked.quantize)
    quantized = Loading(torch.bfloat16, low_memory=True, quantize="int8")
    free = Estimator.free_bytes(device)
    remedies = []
    if need(lean) <= free:
        remedies.append(f"--dtype bfloat16 ({gib(need(lean))})")
    elif need(quantized) <= free and not estimator.model.spec.quantization_config:
        remedies.append(f"--low-memory --quantize int8 ({gib(need(quantized))})")
    if device.type != "cpu" and need(lean) <= Estimator.free_bytes(torch.device("cpu")):
        remedies += ["--device cpu", "enable_group_offload in Python"]
    if not remedies:
        return "Try a smaller size, or Cosmos3-Edge."
    return f"This would do: {', or '.join(remedies)}."
