"""The models that one call works with. They are taken from the pipeline when the call starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKLWan, SchedulerMixin
from torch import Tensor

from omni_models.cosmos3.config import Cosmos3Config
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.vision.source import VisionSource
from omni_pipelines.cosmos3.folder import is_published
from omni_pipelines.cosmos3.safety import SafetyChecker
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.run import Run
from omni_pipelines.diffusion.schedulers.schedule import distilled_sigmas
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.checkpoint import Checkpoint, CheckpointDefaults
from omni_pipelines.text.inputs import InputProcessor


@dataclass(frozen=True, kw_only=True)
class Components:
    name: str | None  # of the checkpoint, for saved files
    checkpoint: Checkpoint
    device: torch.device
    tokenizer: InputProcessor
    transformer: Cosmos3VFMTransformer  # with the adapters that this call chose
    vae: AutoencoderKLWan
    sound_tokenizer: Any
    vision: VisionSource | None
    safety_checker: SafetyChecker | None
    engine: Engine
    cached_text: Cosmos3StateAdapter

    def latent_shape(self, frames: int, height: int, width: int) -> Sequence[int]:
        """[channels, frames, height, width] of one sample."""
        return self.transformer.spec.latent_channel, *self.checkpoint.latent_grid(frames, height, width)

    def denoise(self, run: Run) -> list[Tensor]:
        latents = self.engine.denoise(run, self.cached_text)
        run.request.stop_if_cancelled()
        return latents


def describe_checkpoint(
    transformer: Cosmos3Config,
    vae: Mapping[str, Any],
    scheduler: SchedulerMixin | None,
    flags: Mapping[str, Any],
    defaults: CheckpointDefaults,
    video_negative_prompt: str | None,
) -> Checkpoint:
    """From the configs, which a loaded pipeline and the memory estimate both have."""
    sigmas = None if scheduler is None else distilled_sigmas(scheduler)
    return Checkpoint(
        is_edge=transformer.is_edge,
        is_published=is_published(flags.get("_name_or_path") or ""),
        distilled_steps=len(sigmas) if sigmas else None,
        spatial_stride=vae["scale_factor_spatial"],
        temporal_stride=vae["scale_factor_temporal"],
        uses_system_prompt=flags.get("default_use_system_prompt", True),
        uses_native_schedule=flags.get("use_native_flow_schedule", False),
        video_negative_prompt=video_negative_prompt,
        defaults=defaults,
    )
