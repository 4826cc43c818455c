"""Runs a call's `guider`, which takes the place of classifier-free guidance."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import diffusers.guiders
import torch
from torch import Tensor

from omni_models.cosmos3.inputs import Branch, Segment
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.tensors import join
from omni_models.runtime.memory import is_group_offloaded
from omni_pipelines.diffusion.guidance import Velocities
from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.guiders import Guider, private_copy

COND, UNCOND, COND_SKIP = "pred_cond", "pred_uncond", "pred_cond_skip"  # diffusers' names for the predictions


def ready_guider(guider: Guider, model: Cosmos3VFMTransformer) -> Guider:
    """The guider with an object to run, or an `ArgumentError` if this model cannot run it."""
    if guider.given is None:
        try:
            guider = replace(guider, given=getattr(diffusers.guiders, str(guider.class_name))(**guider.settings))
        except (TypeError, ValueError) as error:
            raise ArgumentError("`guider` is no valid {}: {}", guider.class_name, str(error)) from None
    if guider.class_name != "SkipLayerGuidance":
        return guider

    count = model.spec.num_hidden_layers
    if not frozenset() < guider.skipped_layers < frozenset(range(count)):
        raise ArgumentError("`guider` should skip some of the layers 0 to {}, but not all of them.", count - 1)
    if is_group_offloaded(model):  # With a stream, each layer loads the next one's weights.
        raise ArgumentError("SkipLayerGuidance as `guider` does not go with a group offload. `low_memory` does.")
    return guider


class GuiderState:
    """Each sample of each segment has a copy of the guider, so no norm or momentum mixes it with another."""

    def __init__(self, guider: Guider, main: Branch, negative: Branch) -> None:
        self._main, self._negative = main, negative
        self._skipped_layers = guider.skipped_layers
        kind = _Function if guider.class_name is None else _Stock
        self._copies = [
            [kind(private_copy(guider.given)) for _ in range(main.batch if segment.noisy_runs else 0)]
            for segment in main.segments
        ]
        self._needed: list[str] = []  # the predictions of the current step, after the conditional one
        self._is_active = False

    def start_step(self, number: int, total: int, timestep: Tensor, *, is_active: bool) -> list[Branch]:
        """The branches that this step needs beside the main one. Outside `guidance_interval` there are none."""
        wanted = [guider.start_step(number, total, timestep) for copies in self._copies for guider in copies]
        self._is_active = is_active
        self._needed = wanted[0] if wanted and is_active else []
        return [self._negative if name == UNCOND else self._skipping for name in self._needed]

    @cached_property
    def _skipping(self) -> Branch:
        """It joins after the first step, and so starts with the main branch's text K/V and RoPE tables."""
        return replace(self._main, cache=copy.copy(self._main.cache), skipped_layers=self._skipped_layers)

    def guide(self, main: Velocities, controlled: Velocities, others: Sequence[Velocities]) -> Velocities:
        """Advances the guiders' state, so it is called once for each step.

        Args:
            main: The main branch's velocities.
            controlled: Those after control guidance, which the guider sees as its conditional prediction.
            others: Those of the branches that `start_step` gave.
        """
        if not self._is_active:
            return controlled
        result = list(controlled)
        for index, segment in enumerate(self._main.segments):
            plain, cond = main[index], controlled[index]
            if plain is None or cond is None:
                continue
            predictions: dict[str, Any] = {name: other[index] for name, other in zip(self._needed, others, strict=True)}
            if COND_SKIP in predictions and cond is not plain:
                # The same shift goes on both, so that they differ only by the skipped layers.
                predictions[COND_SKIP] = predictions[COND_SKIP] + (cond - plain)
            with torch.autocast(cond.device.type, enabled=False):
                result[index] = _guide_samples(self._copies[index], segment, {COND: cond, **predictions})
        return result


class _Stock:
    """One of diffusers' guiders."""

    def __init__(self, guider: Any) -> None:
        self.guider = guider

    def start_step(self, number: int, total: int, timestep: Tensor) -> list[str]:
        self.guider.set_state(number, total, timestep)
        _, *others = self.guider.prepare_inputs({})  # On the first step, this also resets the momentum.
        return [getattr(batch, self.guider._identifier_key) for batch in others]

    def combine(self, predictions: Mapping[str, Tensor]) -> Tensor:
        shape = predictions[COND].shape
        if isinstance(self.guider, diffusers.guiders.MagnitudeAwareGuidance):  # Its norm fails on any other rank.
            predictions = {name: prediction.flatten(2) for name, prediction in predictions.items()}
        return self.guider.forward(**predictions).pred.reshape(shape)


class _Function:
    """A user's function of (cond, uncond, step)."""

    def __init__(self, function: Callable[[Tensor, Tensor, int], Any]) -> None:
        self.function = function
        self.number = 0

    def start_step(self, number: int, total: int, timestep: Tensor) -> list[str]:
        self.number = number
        return [UNCOND]

    def combine(self, predictions: Mapping[str, Tensor]) -> Tensor:
        cond = predictions[COND]
        result = self.function(cond, predictions[UNCOND], self.number)
        if not isinstance(result, Tensor) or result.shape != cond.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ArgumentError("`guider` should return a tensor of the shape {} (got {}).", list(cond.shape), got)
        return result.to(cond, copy=True)  # The solver keeps it, and the function may write to its own again.


def _guide_samples(guiders: Sequence[_Stock | _Function], segment: Segment, predictions: dict[str, Tensor]) -> Tensor:
    samples = {name: _without_unused_channels(segment, velocity).split(1) for name, velocity in predictions.items()}
    guided = [guider.combine({name: samples[name][at] for name in samples}) for at, guider in enumerate(guiders)]
    return join(guided)


def _without_unused_channels(segment: Segment, velocity: Tensor) -> Tensor:
    """As in diffusers they are zeros, like the clean frames. What the model predicts there would enter every norm."""
    if segment.used_channels is None:
        return velocity
    velocity = velocity.clone()
    velocity[:, segment.used_channels :] = 0
    return velocity
