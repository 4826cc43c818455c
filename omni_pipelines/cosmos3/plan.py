"""A call that is resolved and has its inputs open, but has not run. Making one needs no weights and writes nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

from torch import Tensor

from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.diffusion.step_caches.config import FewerSteps, StepCacheConfig, to_json
from omni_pipelines.diffusion.step_plans.step_plan import StepPlan
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.requests import Request

R = TypeVar("R", bound=Request, covariant=True)
P = TypeVar("P", bound="Plan[Request]")
_TEXT_TOKENS = 4500  # a long caption and NVIDIA's negative prompt


class Workload(NamedTuple):
    """The size of what is denoised at once."""

    width: int
    height: int
    frames: int = 1
    samples: int = 1
    vision_segments: int = 1  # Transfer has one more for each control, and an instruction edit for its image.
    branches: int = 2
    has_uncontrolled_branch: bool = False  # Control guidance needs one more, which has the target alone.
    stored_frames: int = 0  # the latent frames whose K/V each sample of a world model keeps
    text_tokens: int = _TEXT_TOKENS  # of all distinct prompts and negative prompts
    encoded_size: tuple[int, int] | None = None  # the height and width of inputs that are padded for the VAE
    # `Plan.completed` fills these in.
    encoded_frames: int = 0  # of the longest input that goes through the VAE
    is_decoded: bool = True
    audio_seconds: float = 0
    tensor_pixels: int = 0  # of a result that stays on the device
    has_step_cache: bool = False  # one that keeps hidden states, unlike a step plan

    def tokens(self, checkpoint: Checkpoint) -> int:
        """The vision tokens of a guided forward pass."""
        latent_frames, _, _ = checkpoint.latent_grid(self.frames, self.height, self.width)
        per_segment = latent_frames * self.tokens_per_frame(checkpoint)
        segments = self.branches * self.vision_segments + self.has_uncontrolled_branch
        return self.samples * segments * per_segment

    def tokens_per_frame(self, checkpoint: Checkpoint) -> int:
        patch_side = checkpoint.spatial_stride * checkpoint.patch_size
        return math.ceil(self.width / patch_side) * math.ceil(self.height / patch_side)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Generic[R]):
    """What `pipe.plan(...)` returns, and `pipe.submit` takes. Each mode's subclass adds its opened inputs."""

    request: R
    checkpoint: Checkpoint
    workload: Workload
    """The `width`, `height`, `frames` and `samples` that are denoised at once."""
    total_frames: int = 1
    """The frames in each sample of the result."""
    chunks: int = 1
    """The number of chunks that are denoised one after another."""
    # A pipeline fills these two in.
    step_cache: StepCacheConfig | None = None
    memory_bytes: int = 0
    """An estimate of the memory that the call needs beside the weights."""

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved arguments that all samples share."""
        return self.request.shared_settings()

    @property
    def cache(self) -> dict[str, Any] | None:
        """The step cache that will be on, in the form of its settings file."""
        return to_json(self.step_cache) if self.step_cache else None

    @property
    def tokens(self) -> int:
        """The vision tokens of one forward pass with guidance."""
        return self.workload.tokens(self.checkpoint)

    @property
    def steps(self) -> int:
        """The denoising steps of all chunks together."""
        if isinstance(self.step_cache, StepPlan):
            return self.chunks * len(self.step_cache.jumps)
        return self.chunks * (self.request.num_inference_steps - self.request.skipped_steps)

    @property
    def output_pixels(self) -> int:
        """The pixels of the whole result."""
        size = self.request.output_size or (self.workload.height, self.workload.width)
        return self.workload.samples * self.total_frames * math.prod(size)

    def completed(self) -> Self:
        """The plan with what its inputs, its output and its step cache add to the workload of any mode."""
        request, workload = self.request, self.workload

        def has(*names: str) -> bool:
            return any(getattr(request, name, None) is not None for name in names)

        fps = getattr(request, "fps", None) if getattr(request, "enable_sound", False) else None
        stays_on_device = request.output_type == "pt" and not has("save_to")
        workload = workload._replace(
            encoded_frames=workload.frames if has("video", "controls", "last_image") else int(has("image")),
            is_decoded=request.output_type != "latent",
            audio_seconds=workload.frames / fps if fps else 0,
            tensor_pixels=self.output_pixels if stays_on_device else 0,
            has_step_cache=not isinstance(self.step_cache, FewerSteps | StepPlan | None),
        )
        return replace(self, workload=workload)

    def opening_frames(self) -> list[list[Tensor]]:
        """For each input, the frames that the result starts from, at the model's size."""
        return []

    def __repr__(self) -> str:
        size = f"{self.workload.samples} × {self.workload.width}x{self.workload.height} × {self.total_frames} frames"
        work = f"{self.steps} steps of {self.tokens:,} tokens, about {self.memory_bytes / 2**20:,.0f} MiB"
        return f"Plan({self.request.kind}, {size}, {work})"


class Mode(NamedTuple, Generic[P]):
    request_class: type[Request]
    plan: Callable[[Mapping[str, Any], Checkpoint], P]
    generate: Callable[[P, CallContext], object]
