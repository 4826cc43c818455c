"""A call that is resolved and has its inputs open, but has not run. Making one needs no weights and writes nothing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from diffusers import AutoencoderKLWan
from torch import Tensor

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.vae.wan import decode_bytes, laid_out_bytes, tiled_decode_bytes
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.diffusion.step_caches.config import StepCacheConfig, to_json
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

    def tokens(self, checkpoint: Checkpoint) -> int:
        """The vision tokens of a guided forward pass."""
        latent_frames, _, _ = checkpoint.latent_grid(self.frames, self.height, self.width)
        per_segment = latent_frames * self._tokens_per_frame(checkpoint)
        segments = self.branches * self.vision_segments + self.has_uncontrolled_branch
        return self.samples * segments * per_segment

    def _tokens_per_frame(self, checkpoint: Checkpoint) -> int:
        patch_side = checkpoint.spatial_stride * checkpoint.patch_size
        return math.ceil(self.width / patch_side) * math.ceil(self.height / patch_side)

    def working_bytes(
        self, checkpoint: Checkpoint, spec: Cosmos3Config, vae: AutoencoderKLWan, itemsize: int, *, tiled: bool
    ) -> int:
        """An estimate of the memory needed beside the weights. `tiled` counts on the decode's fallback to tiles."""
        pixels, is_video = self.width * self.height, self.frames > 1 or self.stored_frames > 0
        decoding = decode_bytes(vae.config, pixels, itemsize, is_video=is_video)
        if tiled:
            decoding = min(decoding, tiled_decode_bytes(vae.config, pixels, self.frames, itemsize))
        if is_video:
            decoding += laid_out_bytes(vae, itemsize)

        attention_width = spec.num_attention_heads * spec.head_dim
        values_per_token = 3 * spec.intermediate_size + 4 * (spec.hidden_size + attention_width)
        largest_pass = max(self.tokens(checkpoint), _TEXT_TOKENS) * values_per_token * itemsize
        kv_per_token = spec.num_hidden_layers * 2 * spec.num_key_value_heads * spec.head_dim * itemsize
        # Text K/V is there twice: once for the call, and once in the store for the next. A pool of pages grows ahead
        # of its frames, to at most twice their size.
        frame_tokens = self.samples * self.stored_frames * self._tokens_per_frame(checkpoint)
        return 2 * (_TEXT_TOKENS + frame_tokens) * kv_per_token + max(largest_pass, decoding)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Generic[R]):
    """What `pipe.plan(...)` returns. Each mode's subclass adds its opened inputs."""

    request: R
    checkpoint: Checkpoint
    workload: Workload
    total_frames: int = 1  # of each sample of the result
    chunks: int = 1  # that are denoised one after another
    # A pipeline fills these two in.
    step_cache: StepCacheConfig | None = None
    memory_bytes: int = 0  # an estimate of what the call needs beside the weights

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
        return self.workload.tokens(self.checkpoint)

    @property
    def steps(self) -> int:
        if isinstance(self.step_cache, StepPlan):
            return self.chunks * len(self.step_cache.jumps)
        return self.chunks * (self.request.num_inference_steps - self.request.skipped_steps)

    @property
    def output_pixels(self) -> int:
        size = self.request.output_size or (self.workload.height, self.workload.width)
        return self.workload.samples * self.total_frames * math.prod(size)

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
