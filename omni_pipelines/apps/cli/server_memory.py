"""Plans the memory of `omni serve` for the usual requests, and checks it against the server's limits."""

import math
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

from omni_pipelines import Cosmos3Pipeline, Estimator, Loading, Workload
from omni_pipelines.apps.cli.fitting import Call, fitted
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.pipelines import rollout_to_estimate
from omni_pipelines.apps.server.limits import ServerLimits
from omni_pipelines.spec.limits import limit

_SIDE_STEP = 32  # Every checkpoint takes sides that are multiples of this.
_LIMITS_EXCEED_MEMORY = (
    "omni: the usual sizes fit in memory. A request as large as --max-pixels and --max-frames allow does not, "
    "and would get an error."
)


class MemoryPlan:
    def __init__(self, flags: LoadingFlags, model: str, limits: ServerLimits) -> None:
        self._flags, self._model, self._limits = flags, model, limits
        self._estimator = Estimator.of(model, flags.revision)

    def load_options(self) -> dict[str, Any]:
        """The options of `from_pretrained`. They are for the usual sizes, and a larger request streams more weights.

        So no request that may never come costs every other its precision, or chat its text tower.
        """
        if self._estimator.checkpoint.supports("world"):
            return self._flags.fitted_options(self._model, [("world", self._usual_rollout())])
        options = self._flags.fitted_options(self._model, self._usual_calls())
        self._check_the_largest_requests(options)
        return options

    def _check_the_largest_requests(self, options: dict[str, Any]) -> None:
        """The default limits are far above most requests, so only raised ones have to fit."""
        limits = self._limits
        largest = [
            _call("video", limits.max_pixels, limits.max_frames),
            _call("image", limits.max_pixels, limits.max_samples),
        ]
        try:
            fitted(self._model, largest, {"torch_dtype": self._estimator.dtype} | options, strict=False)
        except MemoryError as error:
            if limits.max_pixels > ServerLimits.max_pixels or limits.max_frames > ServerLimits.max_frames:
                raise MemoryError(f"{error} Or lower --max-frames or --max-pixels.") from None
            print(_LIMITS_EXCEED_MEMORY, file=sys.stderr)

    def limits_for(self, pipeline: Cosmos3Pipeline) -> ServerLimits:
        """A GPU that runs out of memory fails one request. A host kills the process, so no such request may start."""
        if pipeline.device.type == "cuda" or self._limits.max_media_tokens is not None:
            return self._limits
        estimator = self._estimator
        if estimator.checkpoint.supports("world"):
            return self._limits_for_worlds(pipeline)
        probe = Workload(1024, 1024, samples=2**20)  # so large that only the cost of a token counts
        probe_bytes = estimator.footprint(probe, Loading(pipeline.transformer.dtype)).working
        probe_tokens = probe.tokens(estimator.checkpoint)
        free_bytes = estimator.free_bytes(pipeline.device)
        return replace(self._limits, max_media_tokens=free_bytes * probe_tokens // probe_bytes)

    def _limits_for_worlds(self, pipeline: Cosmos3Pipeline) -> ServerLimits:
        """As many worlds of the usual size as fit, and none that is larger than its share of the memory."""
        estimator = self._estimator
        usual = estimator.plan("world", self._usual_rollout())
        world_bytes = estimator.footprint(usual.workload, Loading(pipeline.transformer.dtype)).working
        fitting = max(1, estimator.free_bytes(pipeline.device) // world_bytes)
        worlds = min(self._limits.max_worlds, fitting)
        return replace(self._limits, max_worlds=worlds, max_media_tokens=usual.tokens * fitting // worlds)

    def _usual_rollout(self) -> dict[str, Any]:
        return rollout_to_estimate(self._estimator.checkpoint, num_frames=self._limits.max_frames)

    def _usual_calls(self) -> list[Call]:
        """The checkpoint's default image and video, as far as it makes them and the limits allow."""
        calls = []
        for mode in ("image", "video"):
            with warnings.catch_warnings(action="ignore"), suppress(ValueError):
                usual = self._estimator.plan(mode, {}).workload
                pixels = min(usual.width * usual.height, self._limits.max_pixels)
                calls.append(_call(mode, pixels, min(usual.frames, self._limits.max_frames)))
        return calls


def _call(mode: str, pixels: int, count: int) -> Call:
    """`count` images, or a video of so many frames, as far as the package's own limits allow."""
    height, width = _size(pixels)
    name, most = ("num_images_per_prompt", limit("samples")) if mode == "image" else ("num_frames", limit("frames"))
    count = min(count, most, limit("call_pixels") // (height * width))
    return mode, {"height": height, "width": width, name: count}


def _size(pixels: int) -> tuple[int, int]:
    """A nearly square height and width with close to that area."""
    cells = max(1, min(pixels, limit("pixels")) // _SIDE_STEP**2)
    rows = math.isqrt(cells)
    return rows * _SIDE_STEP, cells // rows * _SIDE_STEP
