"""One step's velocities: picks the branches that are active, runs them in one pass and combines them."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_models import Branch
from omni_models.cosmos3.inputs import length_of
from omni_pipelines.caches.settings import new_predictor
from omni_pipelines.caches.state_adapter import Cosmos3StateAdapter
from omni_pipelines.caches.steps import Step
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.call import Call


@dataclass(frozen=True)
class Guide:
    """A branch to steer away from. Its segments are the last ones of the main branch."""

    branch: Branch
    interval: tuple[float, float] | None
    scale: float | None = None  # None follows `guidance_scale`, which a callback may change


class Guidance:
    def __init__(
        self, call: Call[Request], main: Branch, guides: Sequence[Guide], adapter: Cosmos3StateAdapter
    ) -> None:
        self.call, self.guides, self.adapter = call, guides, adapter
        self.branches = [main, *(guide.branch for guide in guides)]
        self.predictor = new_predictor(call.pipeline.transformer, call.step_cache)

    def velocities(self, latents: Sequence[Tensor], step: Step, timestep: float) -> list[Tensor | None]:
        scales = {}
        for place, guide in enumerate(self.guides, 1):
            scale = self.call.pipeline.guidance_scale if guide.scale is None else guide.scale
            if scale != 1 and self.call.recipe.within(guide.interval, timestep):
                scales[place] = float(scale)
        velocities, *others = self._predict({place: _at(self.branches[place], latents) for place in (0, *scales)}, step)
        for other, scale in zip(others, scales.values(), strict=True):
            for index in range(-len(other), 0):
                away, towards = other[index], velocities[index]
                if away is not None and towards is not None:
                    velocities[index] = torch.lerp(away, towards, scale)
        return velocities

    def _predict(self, branches: dict[int, Branch], step: Step) -> list[list[Tensor | None]]:
        """A branch meets its session on its first pass, so one that never runs costs nothing."""
        first = {place: branch for place, branch in branches.items() if branch.cache.cached_kv is None}
        for place, branch in first.items():
            self.adapter.restore(place, branch)
        known = {text: length_of(kv) for branch in first.values() for text, kv in branch.cache.known.items()}
        skipped_before = self.predictor.skipped
        pipeline = self.call.pipeline
        with pipeline._upsamplers.swapping if pipeline.transformer.text_source else nullcontext():
            predictions = self.predictor(list(branches.values()), step)
        for place, branch in first.items():
            self.adapter.capture(place, branch)

        texts = {place: kv.texts for place, branch in branches.items() if (kv := branch.cache.cached_kv)}
        computed = sum(len(text) - known.get(text, 0) for text in {text for place in first for text in texts[place]})
        stats, skipped = self.call.stats, self.predictor.skipped - skipped_before
        stats.steps += 1
        stats.passes_run += sum(map(len, texts.values())) - skipped
        stats.passes_skipped += skipped
        stats.text_tokens_computed += computed
        stats.text_tokens_reused += sum(len(text) for batch in texts.values() for text in batch) - computed
        return predictions


def _at(branch: Branch, latents: Sequence[Tensor]) -> Branch:
    pairs = zip(branch.segments, latents[-len(branch.segments) :], strict=True)
    return replace(branch, segments=tuple(replace(segment, latents=tensor) for segment, tensor in pairs))
