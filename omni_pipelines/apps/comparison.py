"""Runs the same job here and in diffusers, for agreement and speed. `omni check` and the benchmarks use it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from torch import Tensor

from omni_pipelines import Cosmos3Pipeline

# In half precision the two sides round in different places, and guidance widens the gap step by step.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.05, torch.bfloat16: 0.2}

Work = Callable[[], Tensor]


def diffusers_twin(ours: Cosmos3Pipeline, transformer: diffusers.Cosmos3OmniTransformer) -> Callable[..., Any]:
    """diffusers' pipeline for this checkpoint, on its own transformer and our other components. Returns the video."""
    parts = {
        "transformer": transformer,
        "text_tokenizer": ours.text_tokenizer,
        "vae": ours.vae,
        "scheduler": ours.scheduler,
    }
    flags = {flag: ours.config[flag] for flag in ("default_use_system_prompt", "use_native_flow_schedule")}
    if sampler := ours.scheduler.config.get("fixed_step_sampler_config"):  # Only the modular pipeline has this one.
        sigmas = sampler["t_list"]
        modular = diffusers.Cosmos3DistilledBlocks().init_pipeline()
        modular.update_components(
            **parts, distilled_sigmas=sigmas, default_use_system_prompt=ours.config.default_use_system_prompt
        )
        modular.disable_safety_checker()
        modular.set_progress_bar_config(disable=True)
        return lambda **arguments: modular(**arguments, output="videos")
    pipeline = diffusers.Cosmos3OmniPipeline(**parts, **flags, enable_safety_checker=False)
    pipeline.set_progress_bar_config(disable=True)
    return lambda **arguments: pipeline(**arguments).video


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2."""
    if actual.shape != expected.shape:
        raise ValueError(f"Cannot compare the shapes {list(actual.shape)} and {list(expected.shape)}.")
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return float((actual - expected).norm() / expected.norm())


def timed(job: Work) -> tuple[Tensor, float]:
    """The job's result and its time in seconds. Copying the result to the host waits for the GPU to finish."""
    started = time.perf_counter()
    with torch.no_grad():
        result = job().cpu()
    return result, time.perf_counter() - started


@dataclass(frozen=True)
class Comparison:
    ours: list[float]  # seconds
    theirs: list[float]
    error: float
    peer: str = "diffusers"

    @property
    def speedups(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    def __str__(self) -> str:
        return (
            f"ours {statistics.median(self.ours):.3g} s, {self.peer} {statistics.median(self.theirs):.3g} s: "
            f"{statistics.median(self.speedups):.2f}x ({min(self.speedups):.2f} to {max(self.speedups):.2f} "
            f"in {len(self.ours)} runs), relative error {self.error:.1e}"
        )
