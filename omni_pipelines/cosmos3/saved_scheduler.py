"""Rebuilds the scheduler of a saved file. diffusers checks no config, and allocates whatever one asks for."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import SchedulerMixin

from omni_pipelines.cosmos3.checkpoint import build_scheduler
from omni_pipelines.diffusion.solvers.schedule import start_scheduler

_LARGEST = {"num_train_timesteps": 10_000, "solver_order": 8, "base_image_seq_len": 2**24, "max_image_seq_len": 2**24}
_LARGEST_OTHER = 1_000
_TRIAL_STEPS = 4


def saved_scheduler(record: Mapping[str, Any], source: Path) -> SchedulerMixin | None:
    """From what `read_metadata(source)` returned. It is None if the file was made with the checkpoint's own."""
    if not (config := record.get("scheduler")):
        return None
    for name, value in config.items():
        largest = _LARGEST.get(name, _LARGEST_OTHER)
        if any(number > largest for number in _numbers_in(value)):
            raise ValueError(f"The scheduler in {source} has a {name} above {largest:,}, which is the limit.")
    try:
        scheduler = build_scheduler(config, {}, source)
        _try_out(scheduler, record["settings"].get("flow_shift", 1))
    except Exception as error:  # A value of the wrong kind raises anything, anywhere in diffusers.
        raise ValueError(f"The scheduler in {source} cannot be used: {error}") from error
    return scheduler


def _numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(item)


def _try_out(template: SchedulerMixin, flow_shift: float | str) -> None:
    scheduler = start_scheduler(template, _TRIAL_STEPS, flow_shift, native_grid=False)
    latents = torch.ones(1, 1, 1, 2, 2)
    for timestep in scheduler.timesteps[:_TRIAL_STEPS]:
        scheduler.step(latents, timestep, latents)
