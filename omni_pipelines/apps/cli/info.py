"""`omni info`: describes this machine, or estimates a model's memory and suggests commands that fit."""

import platform
import re
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import omni_pipelines
from omni_pipelines.apps.cli.placement import memory_cap, pick_device
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.limits import gib

if TYPE_CHECKING:
    import torch


@dataclass
class Info:
    """Describe this machine, or show how a model fits into memory.

    Without a MODEL, it shows the device, the versions and the kernels in use. With one, it shows the memory that the
    model needs, the size of its download, and commands that fit.
    """

    GROUPS = {"Model": "model revision", "Machine": "device memory", "Size": "width height frames"}
    EXAMPLES = ("omni info", "omni info nvidia/Cosmos3-Nano --memory 12GiB")

    model: tyro.conf.Positional[str | None] = None
    """The model, as a Hub id or a folder. Only its configs are downloaded."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub, such as fp8."""
    width: int | None = None
    """Plan for this width in pixels. Default: the model's own."""
    height: int | None = None
    """Plan for this height in pixels. Default: the model's own."""
    frames: int | None = None
    """Plan only for a video of this many frames, or with 1 only for an image."""
    device: str | None = None
    """The device, such as cpu, cuda, cuda:1 or mps. Default: a GPU if there is one, or if --memory is given."""
    memory: Annotated[str | None, tyro.conf.arg(metavar="SIZE")] = None
    """Suggest commands that fit in this much memory, such as 12GiB. Default: what is free on this machine."""

    def run(self) -> int:
        sizes = {"width": self.width, "height": self.height, "num_frames": self.frames}
        given = {name: value for name, value in sizes.items() if value is not None}
        if given and (self.model is None or min(given.values()) < 1):
            raise ValueError("--width, --height and --frames go with a MODEL, and should be at least 1.")
        if self.model is None and (self.revision or self.memory is not None):
            raise ValueError(f"{'--revision' if self.revision else '--memory'} goes with a MODEL.")
        return self._machine() if self.model is None else self._memory(self.model, given)

    def _memory(self, model: str, sizes: dict[str, int]) -> int:
        from omni_pipelines.apps.cli.suggestions import Suggestions

        cap = memory_cap(self.memory)
        device = self._planned_device()
        estimator = omni_pipelines.Estimator.of(model, self.revision)
        budget = cap or estimator.budget(device)
        given = {"-m": model, "--revision": self.revision, "--device": self.device, "--memory": self.memory}
        flags = [word for flag, value in given.items() if value for word in (flag, value)]
        suggestions = Suggestions(estimator, device, budget, flags)

        print(f"{model} in {str(estimator.dtype).removeprefix('torch.')}, computed for {gib(budget)} on {device}")
        if (missing := estimator.download_bytes) is not None:
            print(f"The download is {gib(missing)}." if missing else "The weights are downloaded already.")
        modes = self._modes(estimator.checkpoint)
        if modes == ["image"]:
            sizes.pop("num_frames", None)
        for mode in modes:
            plan = suggestions.plan(mode, sizes)
            size = _size_of_world(plan) if mode == "world" else _size_of(plan.workload)
            least, whole = suggestions.memory_range(plan.workload)
            print(f"\n{mode}, {size}: {gib(whole)} with all weights in memory, and at least {gib(least)}")
            for line in suggestions.lines(mode, sizes):
                print(f"  {line}")
        if estimator.checkpoint.family != "distilled":
            self._training_memory(estimator)
        return 0

    def _planned_device(self) -> "torch.device":
        """With --memory it need not be in this machine."""
        import torch

        if self.memory is None:
            return torch.device(pick_device(self.device))
        if self.device is None:
            best = omni_pipelines.best_device()
            return torch.device("cuda") if best.type == "cpu" else best
        if not re.fullmatch(r"cpu|mps|cuda(:\d)?", self.device):
            raise ValueError(f"--device should be cpu, cuda, cuda:N or mps (got {self.device!r}).")
        return torch.device(self.device)

    def _modes(self, checkpoint: Checkpoint) -> list[str]:
        if checkpoint.world is not None:
            return ["world"]
        if self.frames is None:
            return [mode for mode in ("image", "video") if checkpoint.supports(mode)]
        return ["image" if self.frames == 1 else "video"]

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
        cached = f"up to {gib(settings.text_cache_bytes)} of cached text"
        print(f"\nomni train, {_size_of(workload)}: {gib(need.total)}, with {cached}")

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
