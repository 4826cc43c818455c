"""`omni info`: describes this machine, or estimates a model's memory."""

import platform
import warnings
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import pick_device
from omni_pipelines.apps.pipelines import rollout_to_estimate
from omni_pipelines.spec.limits import gib


@dataclass
class Info:
    """Show the device, the versions and which kernels are in use; or for a MODEL, the memory that it needs."""

    model: tyro.conf.Positional[str | None] = None
    """A Hub id or a folder. Only its configs are fetched."""
    revision: str | None = None
    """A branch, tag or commit of a model on the Hub, such as fp8."""
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    """With this, only a video of so many frames is shown, or for 1 an image."""
    device: str | None = None
    """Such as cpu, cuda or cuda:1. A GPU if there is one."""

    def run(self) -> int:
        sizes = {"width": self.width, "height": self.height, "num_frames": self.frames}
        given = {name: value for name, value in sizes.items() if value is not None}
        if given and (self.model is None or min(given.values()) < 1):
            raise ValueError("--width, --height and --frames go with a MODEL, and should be at least 1.")
        if self.revision and self.model is None:
            raise ValueError("--revision goes with a MODEL.")
        return self._machine() if self.model is None else self._memory(self.model, given)

    def _memory(self, model: str, given: dict[str, int]) -> int:
        import torch

        from omni_pipelines import Estimator, Loading

        estimator = Estimator.of(model, self.revision)
        device = torch.device(pick_device(self.device))
        dtype = estimator.dtype
        free = estimator.free_bytes(device)
        print(f"{model} in {str(dtype).removeprefix('torch.')}, computed; {device} has {gib(free)} free")
        ways = {"as it is": Loading(dtype), "--low-memory": Loading(dtype, low_memory=True)}
        if not estimator.model.spec.quantization_config:
            ways["--quantize int8"] = Loading(dtype, quantize="int8")
            ways["both"] = Loading(dtype, low_memory=True, quantize="int8")

        world = estimator.checkpoint.world
        arguments: dict[str, Any] = given
        if world is not None:
            modes, arguments = ["world"], rollout_to_estimate(estimator.checkpoint, **given)
        elif self.frames is None:
            modes = [mode for mode in ("image", "video") if estimator.checkpoint.supports(mode)]
        elif self.frames == 1:
            modes = ["image"]
            del given["num_frames"]
        else:
            modes = ["video"]
        for mode in modes:
            with warnings.catch_warnings(action="ignore"):  # They are about output quality, and nothing is rendered.
                plan = estimator.plan(mode, arguments)
            workload = plan.workload
            print(f"{mode}, {_size_of_world(plan) if world else _size_of(workload)}")
            for name, loading in ways.items():
                need = estimator.footprint(workload, loading)
                least = estimator.footprint(workload, loading, tiled=True)
                totals = f"{gib(need.total):>10}, or {gib(least.total):>9} decoded in tiles"
                print(f"  {name:16} {totals}  ({gib(need.weights)} of weights)")
        if estimator.checkpoint.family != "distilled":
            self._training_memory(estimator)
        return 0

    def _training_memory(self, estimator: "omni_pipelines.Estimator") -> None:
        from omni_pipelines import Loading, Workload
        from omni_pipelines.apps.training.buckets import bucket_of
        from omni_pipelines.apps.training.settings import settings_for

        settings = settings_for(estimator.checkpoint, {})
        frames = self.frames or 1
        height, width = bucket_of(estimator.checkpoint, settings, 9, 16, is_video=frames > 1)
        workload = Workload(self.width or width, self.height or height, frames, settings.train_batch_size, branches=1)
        loading = Loading(estimator.dtype, low_memory=settings.low_memory)
        need = estimator.training_footprint(
            workload, loading, settings.text_cache_bytes, recomputes=settings.gradient_checkpointing
        )
        print(f"omni train, {_size_of(workload)}")
        print(f"  {'by default':16} {gib(need.total):>10}  (up to {gib(settings.text_cache_bytes)} of cached text)")

    def _machine(self) -> int:
        import torch

        from omni_kernels import OPS
        from omni_kernels.attention import DENSE_MIN_TOKENS
        from omni_kernels.cpu.library import LIBRARY
        from omni_kernels.dense import long_row_backend
        from omni_pipelines import Cosmos3ImagePipeline

        device = torch.device(pick_device(self.device))
        hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            hardware = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, sm_{card.major}{card.minor}"
        print(f"device: {device} ({hardware})\npython: {platform.python_version()}")
        for package in ("omni-pipelines", "torch", "triton", "diffusers", "transformers"):
            print(f"{package}: {_version(package)}")

        # A kernel is only trusted after its first call, so make one before reporting.
        pipeline = Cosmos3ImagePipeline.from_pretrained("mini", device_map=device)
        pipeline.set_progress_bar_config(disable=True)
        pipeline("", num_inference_steps=1, output_type="latent")
        print(f"native CPU kernels: {LIBRARY.description}\nkernels:")
        for op in OPS:
            backend = op.backend(device)
            untried = backend != "torch" and not op.checked
            note = " (checked at first use)" if untried else ""
            print(f"  {op.name}: {backend}{note}")
        print(f"attention from {DENSE_MIN_TOKENS:,} tokens a row, in bfloat16: {long_row_backend(device)}")
        return 0


def _size_of(workload: "omni_pipelines.Workload") -> str:
    length = f", {workload.frames} frames" if workload.frames > 1 else ""
    return f"{workload.width}x{workload.height}{length}"


def _size_of_world(plan: "omni_pipelines.Plan[Any]") -> str:
    window = plan.request.window_frames
    length = f"of any length with a window of {window} latent frames" if window else f"{plan.total_frames} frames"
    return f"{plan.workload.width}x{plan.workload.height}, {length}"


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
