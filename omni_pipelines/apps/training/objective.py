"""NVIDIA's flow-matching loss, through the pipelines' own prompts, text cache and transformer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_kernels.transfer import send
from omni_models.cosmos3.inputs import Branch, join_kv
from omni_models.cosmos3.stack_input import StackInput, merge
from omni_pipelines.apps.training.data_set import Sample
from omni_pipelines.apps.training.draws import Draw
from omni_pipelines.cosmos3.branches import text_branch
from omni_pipelines.cosmos3.segments import vision_segment
from omni_pipelines.kv.state_adapter import Cosmos3StateAdapter
from omni_pipelines.spec.prompts import Shot, format_prompt

_EDGE_LOSS_SCALE = 10.0


class Item(NamedTuple):
    sample: Sample
    latents: Tensor
    draw: Draw


class Objective:
    """The text tower has no adapter, so a caption's K/V needs no gradient and stays valid for the whole run."""

    def __init__(self, pipeline: Any) -> None:
        self.transformer, self.device = pipeline.transformer, pipeline.device
        self.checkpoint = pipeline._checkpoint()
        self.tokenizer = pipeline._current_tokenizer()
        self.cached_text = Cosmos3StateAdapter(pipeline.sessions, None, self.transformer, self.device)

    def loss(self, items: Sequence[Item]) -> Tensor:
        """The mean of the samples' losses. They share one ragged pass, each with its own size and timestep."""
        branches, targets = zip(*map(self._noised, items), strict=True)
        with self.cached_text.pinned():
            for branch in branches:
                self.cached_text.restore(0, branch)
            self.transformer._prefill(branches)  # together, since each pass reads a streamed text tower once more
            parts = [self._embedded(branch, item.draw.sigma) for branch, item in zip(branches, items, strict=True)]
        hidden_states = self.transformer._gen_stack(merge(parts, join_kv([part.text for part in parts])))
        velocities = self.transformer._gen_postprocess(hidden_states, branches)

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
        shot = Shot(sample.height, sample.width, states_resolution=request.add_resolution_template)
        if sample.frames is not None:
            shot = replace(
                shot,
                num_frames=len(sample.frames),
                fps=request.model_fps,
                states_duration=request.add_duration_template,
            )
        noisy = torch.lerp(latents, noise, draw.sigma)
        segment = vision_segment(self.checkpoint, shot.fps, noisy, latents, range(draw.clean_frames))
        text = "" if draw.drops_caption else format_prompt(sample.caption, shot, request.rules)
        return text_branch(request, self.tokenizer, [text], shot.system_prompt, [segment]), target

    def _embedded(self, branch: Branch, sigma: float) -> StackInput:
        inputs = self.transformer._gen_preprocess([branch], torch.full((1,), 1000 * sigma, device=self.device))
        self.cached_text.capture(0, branch)
        return inputs
