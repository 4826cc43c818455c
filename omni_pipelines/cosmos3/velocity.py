"""One unguided prediction and a call's noise levels, for users who write a sampler of their own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Branch, Segment
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_pipelines.cosmos3.conditioning.frames import vision_segment
from omni_pipelines.cosmos3.conditioning.prompts import prompt_branches
from omni_pipelines.cosmos3.latents import latent_frame_count
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.arguments import Arguments, Index, parsed, real
from omni_pipelines.spec.checkpoint import Checkpoint
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.prompts import PromptMetadata
from omni_pipelines.spec.requests import ImageRequest, Request
from omni_pipelines.spec.resolve import resolve
from omni_pipelines.spec.values import Texts
from omni_pipelines.spec.video_requests import VideoRequest
from omni_pipelines.text.inputs import InputProcessor

_LAST_TIMESTEP = 1000


class Schedule(NamedTuple):
    """Step i runs the model at `timesteps[i]`, and takes the latents from `sigmas[i]` to `sigmas[i + 1]`."""

    timesteps: list[float]
    sigmas: list[float]


class _VelocityArguments(Arguments):
    prompt: Texts
    negative: bool
    clean_frames: list[Index]


class Prediction(NamedTuple):
    """The checked arguments of `pipe.velocity`."""

    request: ImageRequest | VideoRequest
    segment: Segment
    timesteps: Tensor  # one, or one for each sample
    is_negative: bool

    def branch(self, tokenizer: InputProcessor) -> Branch:
        request = self.request
        if isinstance(request, VideoRequest):
            metadata = request.prompt_metadata(request.num_frames)
        else:
            metadata = PromptMetadata(request.height, request.width, states_resolution=request.add_resolution_template)
        positive, negative = prompt_branches(request, tokenizer, metadata, [self.segment])
        return negative if self.is_negative else positive


def require_plain_mode(request_class: type[Request], method: str) -> None:
    if request_class not in (ImageRequest, VideoRequest):
        raise NotImplementedError(f"`{method}` is for Cosmos3ImagePipeline and Cosmos3VideoPipeline.")


def plan_prediction(
    request_class: type[Any], checkpoint: Checkpoint, channels: int, device: torch.device, given: Mapping[str, Any]
) -> Prediction:
    """`given` has the arguments of `pipe.velocity`. The size follows the latents."""
    settings = dict(given)
    latents, timestep = settings.pop("latents"), settings.pop("timestep")
    asked = _VelocityArguments.check({name: settings.pop(name) for name in _VelocityArguments.model_fields})
    frames = latent_frame_count(checkpoint, channels, latents)
    batch, _, latent_frames, rows, columns = latents.shape
    if len(asked.prompt) not in (1, batch):
        raise ArgumentError("`prompt` should be one text, or one for each of {} samples.", batch)
    if not set(asked.clean_frames) < set(range(latent_frames)):
        raise ArgumentError("`clean_frames` should be some of the {} latent frames, but not all.", latent_frames)

    settings["prompt"] = asked.prompt * (batch // len(asked.prompt))
    settings["negative_prompt"] = settings["prompt"] if asked.negative else ""
    settings["height"], settings["width"] = rows * checkpoint.spatial_stride, columns * checkpoint.spatial_stride
    if request_class is VideoRequest:
        settings["num_frames"] = frames
    elif frames > 1:
        raise ArgumentError("`latents` has {} frames, so it goes with Cosmos3VideoPipeline.", latent_frames)
    request = resolve(request_class, settings, checkpoint)

    latents = latents.to(device, torch.float32)
    segment = Segment(latents)
    if isinstance(request, VideoRequest):
        segment = vision_segment(checkpoint, request.model_fps, latents, latents, asked.clean_frames)
    return Prediction(request, segment, _timesteps(timestep, batch, device), asked.negative)


def _timesteps(timestep: Any, batch: int, device: torch.device) -> Tensor:
    """The range of a tensor on a GPU is not checked, which would be another wait for the GPU."""
    if not isinstance(timestep, Tensor):
        values = np.atleast_1d(np.asarray(timestep, dtype=object))
        timestep = torch.tensor([parsed("timestep", real, value) for value in values])
    if timestep.ndim > 1 or timestep.numel() not in (1, batch):
        raise ArgumentError("`timestep` should be one number, or one for each of {} samples.", batch)
    timestep = timestep.flatten().float()
    if not timestep.is_cpu:
        return timestep.to(device)
    if not ((timestep >= 0) & (timestep <= _LAST_TIMESTEP)).all():
        raise ArgumentError("`timestep` should be between 0 and {}.", _LAST_TIMESTEP)
    return send(timestep, device)


def predict(
    model: Cosmos3VFMTransformer, cached_text: Cosmos3StateAdapter, branch: Branch, timesteps: Tensor
) -> Tensor:
    if model.ranks is not None and _needs_gradient(branch.segments[0].latents, timesteps, *model.parameters()):
        raise ArgumentError("`velocity` has no gradients with `parallel`. Call it under torch.no_grad().")
    # Cached K/V has no graph behind it, so a text tower that is being trained runs every time.
    trains_text = _needs_gradient(*model.embed_tokens.parameters(), *model.text_layers.parameters())
    with cached_text.pinned():
        cached_text.restore_new({} if trains_text else {0: branch})
        ((velocity,),) = model([branch], timesteps)
        cached_text.capture_new()
    return velocity


def _needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
