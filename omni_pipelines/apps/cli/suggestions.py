"""The commands that `omni info` suggests for a budget of memory."""

import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from omni_pipelines import DoesNotFitError, Estimator, Loading, Plan, Way, Workload
from omni_pipelines.apps.cli.fitting import fitting_ways
from omni_pipelines.apps.pipelines import rollout_to_estimate
from omni_pipelines.spec.limits import gib
from omni_pipelines.spec.tiers import tier_size

_SMALLER_TIERS = (480, 256)
_FLAGS = {"width": "--width", "height": "--height", "num_frames": "--frames"}
_COSTS = {
    "int8-dynamic": "8-bit matmuls, which change the result a little",
    "int8": "8-bit weights, which change the result a little",
}


class _Choice(NamedTuple):
    loading: Loading
    way: Way


@dataclass(frozen=True)
class Suggestions:
    estimator: Estimator
    device: torch.device
    budget: int
    flags: Sequence[str]  # that every command has, such as the model

    def plan(self, mode: str, sizes: dict[str, int]) -> Plan[Any]:
        arguments = rollout_to_estimate(self.estimator.checkpoint, **sizes) if mode == "world" else sizes
        with warnings.catch_warnings(action="ignore"):  # They are about output quality, and nothing is rendered.
            return self.estimator.plan(mode, arguments)

    def memory_range(self, workload: Workload) -> tuple[int, int]:
        """The least budget in which it runs exactly, and the one from which nothing is streamed."""

        def peak(budget: int) -> int:
            return self.estimator.fastest_way(workload, Loading(self.estimator.dtype), budget, self.device).peak

        least = 0
        while (needed := peak(least)) > least:  # Cached text gets a share of each larger budget.
            least = needed
        return least, peak(sys.maxsize)

    def lines(self, mode: str, sizes: dict[str, int]) -> Iterator[str]:
        """Each command follows a comment on how it runs. If none fits, those for the largest smaller size follow."""
        workload = self.plan(mode, sizes).workload
        choices = self._choices(workload)
        if not choices:
            yield "# This size does not fit."
        for smaller in _smaller(sizes, workload):
            if not choices:
                sizes, choices = smaller, self._choices(self.plan(mode, smaller).workload)
        for loading, way in choices:
            yield f"# {self._cost(loading)}; {way}; about {gib(way.peak)}"
            yield self._command(mode, sizes, loading)

    def _choices(self, workload: Workload) -> list[_Choice]:
        """Fastest first. 8-bit matmuls save time, except on MPS, where 8 bits only save memory."""
        exact = self._choice(workload, None)
        if self.estimator.is_quantized:
            choices = [exact]
        elif self.device.type == "mps":
            choices = [exact or self._choice(workload, "int8")]
        else:
            choices = [self._choice(workload, "int8-dynamic"), exact]
        return [choice for choice in choices if choice]

    def _choice(self, workload: Workload, quantize: str | None) -> _Choice | None:
        asked = Loading(self.estimator.dtype, quantize=quantize)
        with suppress(DoesNotFitError):
            loading, (way,) = fitting_ways(self.estimator, [(workload, False)], asked, self.budget, self.device)
            return _Choice(loading, way)
        return None

    def _cost(self, loading: Loading) -> str:
        if loading.quantize:
            return _COSTS[loading.quantize]
        return "Exact" if loading.dtype == self.estimator.dtype else "In bfloat16, which changes the result a little"

    def _command(self, mode: str, sizes: dict[str, int], loading: Loading) -> str:
        words = [*self.flags]
        if world := self.estimator.checkpoint.world:
            control = [] if world.takes_actions else ["--control", f"{world.conditioning.hints[0]}=control.mp4"]
            words += control or ["--actions", "actions.json"]
        for name, value in sizes.items():
            words += [_FLAGS[name], str(value)]
        if loading.dtype != self.estimator.dtype:
            words += ["--dtype", "bfloat16"]
        if loading.quantize:
            words += ["--quantize", loading.quantize]
        words += ["-o", "image.png" if mode == "image" else "video.mp4"]
        return f'omni generate "a red cube" {shlex.join(words)}'


def _smaller(sizes: dict[str, int], workload: Workload) -> Iterator[dict[str, int]]:
    """The trained sizes of the same shape that have fewer pixels."""
    for tier in _SMALLER_TIERS:
        height, width = tier_size(tier, workload.height, workload.width)
        if height * width < workload.height * workload.width:
            yield sizes | {"width": width, "height": height}
