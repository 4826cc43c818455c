"""NVIDIA's flow-matching loss, through the pipelines' own prompts, text cache and transformer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Branch
from omni_pipelines import Cosmos3ImagePipeline, InputProcessor
from omni_pipelines.apps.training.data_set import Sample
from omni_pipelines.apps.training.draws import Draw
from omni_pipelines.cosmos3.conditioning.frames import vision_segment
from omni_pipelines.cosmos3.conditioning.prompts import text_branch
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.prompts import PromptMetadata, format_prompt

_EDGE_LOSS_SCALE = 10.0


class Item(NamedTuple):
    sample: Sample
    latents: Tensor
    draw: Draw


class Objective:
    """The text tower has no adapter, so a caption's K/V needs no gradient and stays valid for the whole run."""

    def __init__(self, pipeline: Cosmos3ImagePipeline) -> None:
        self.transformer = pipeline.transformer
        self.device = pipeline.device
        self.checkpoint = pipeline.checkpoint
        self.tokenizer = InputProcessor(pipeline.text_tokenizer)
        self.cached_text = Cosmos3StateAdapter(pipeline.sessions, None, self.transformer, self.device)

    def loss(self, items: Sequence[Item]) -> Tensor:
        """The mean of the samples' losses. They share one ragged forward pass, each with its own size and timestep."""
        branches, targets = zip(*map(self._noised, items), strict=True)
        timesteps = send(torch.tensor([1000 * item.draw.sigma for item in items]), self.device)
        with self.cached_text.pinned():
            self.cached_text.restore_new(dict(enumerate(branches)))
            velocities = self.transformer(branches, timesteps)
            self.cached_text.capture_new()

        # Clean frames have no error, but count in the mean.
        losses = [(velocity - target).square().mean() for (velocity,), target in zip(velocities, targets, strict=True)]
        return torch.stack(losses).mean() * (_EDGE_LOSS_SCALE if self.checkpoint.is_edge else 1)

    def _noised(self, item: Item) -> tuple[Branch, Tensor]:
        """The model's input, and the velocity that it should give."""
        sample, draw = item.sample, item.draw
        latents, noise = send(item.latents, self.device), send(draw.noise, self.device)
        target = noise - latents
        target[:, :, : draw.clean_frames] = 0

        request = sample.request(self.checkpoint)
        metadata = PromptMetadata(sample.height, sample.width, states_resolution=request.add_resolution_template)
        if sample.frames is not None:
            metadata = replace(
                metadata,
                num_frames=len(sample.frames),
                fps=request.model_fps,
                states_duration=request.add_duration_template,
            )
        noisy = torch.lerp(latents, noise, draw.sigma)
        segment = vision_segment(self.checkpoint, metadata.fps, noisy, latents, range(draw.clean_frames))
        text = "" if draw.drops_caption else format_prompt(sample.caption, metadata, request.rules)
        return text_branch(request, self.tokenizer, [text], metadata.system_prompt, [segment]), target
