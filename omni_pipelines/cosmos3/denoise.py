"""The one denoising loop. Modes differ only in the segments and guides that they bring to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omni_models import Branch
from omni_pipelines.cosmos3.call import Call
from omni_pipelines.cosmos3.outputs import Stats
from omni_pipelines.cosmos3.requests import Request
from omni_pipelines.cosmos3.schedule import accepts


@dataclass(frozen=True)
class Guide:
    """A branch to steer away from. Its segments are the last ones of the main branch."""

    branch: Branch
    interval: tuple[float, float] | None


def denoise(call: Call[Request], main: Branch, guide: Guide) -> list[Tensor]:
    """Step the main branch's segments from their starting latents to clean ones."""
    pipeline, request = call.pipeline, call.request
    latents = [segment.latents for segment in main.segments]
    scheduler = pipeline.scheduler
    extra = {"generator": call.generator} if accepts(scheduler.step, "generator") else {}
    on_device = scheduler.timesteps.to(call.device, torch.float32)
    pipeline._num_timesteps = len(on_device)
    tally = _Tally(call.stats)

    with call.timed("denoise"), pipeline.progress_bar(total=len(on_device)) as progress:
        for step, timestep in enumerate(scheduler.timesteps):
            if pipeline.interrupt:
                break
            pipeline._current_timestep = timestep
            guided = pipeline.guidance_scale != 1 and call.recipe.within(guide.interval, float(timestep))
            branches = [_with_latents(branch, latents) for branch in (main, guide.branch)[: 1 + guided]]
            predictions = pipeline.transformer(branches, on_device[step : step + 1])
            tally.add(branches)
            velocity = predictions[0][0]
            if guided:
                velocity = torch.lerp(predictions[1][0], velocity, float(pipeline.guidance_scale))
            latents[0] = scheduler.step(velocity, timestep, latents[0], return_dict=False, **extra)[0]
            if request.callback_on_step_end is not None:
                latents[0] = _run_callback(call, step, timestep, latents[0])
            progress.update()
        if not all(tensor.isfinite().all() for tensor in latents):
            raise FloatingPointError(
                "Denoising gave NaN or infinite latents. float16 overflows on Cosmos3, so use bfloat16 or float32; "
                "otherwise check `latents`, `guidance_scale` and the checkpoint."
            )
    return latents


def _with_latents(branch: Branch, latents: Sequence[Tensor]) -> Branch:
    pairs = zip(branch.segments, latents[-len(branch.segments) :], strict=True)
    return replace(branch, segments=tuple(replace(segment, latents=tensor) for segment, tensor in pairs))


class _Tally:
    """Counts a step's work from what the caches know on the host."""

    def __init__(self, stats: Stats) -> None:
        self.stats = stats
        self.seen: set[tuple[int, tuple[int, int]]] = set()  # the texts computed so far: (store, span)

    def add(self, branches: Sequence[Branch]) -> None:
        self.stats.steps += 1
        for text in filter(None, (branch.cache.cached_kv for branch in branches)):
            new = {(id(text.layers[0]), span) for span in text.spans} - self.seen
            self.seen |= new
            computed = sum(length for _, (_, length) in new)
            self.stats.passes_run += len(text.spans)
            self.stats.text_tokens_computed += computed
            self.stats.text_tokens_reused += sum(text.lengths) - computed


def _run_callback(call: Call[Request], step: int, timestep: Tensor, latents: Tensor) -> Tensor:
    callback, names = call.request.callback_on_step_end, call.request.callback_on_step_end_tensor_inputs
    assert callback is not None
    returned = callback(
        call.pipeline, step, timestep, dict.fromkeys(getattr(callback, "tensor_inputs", names), latents)
    )
    if returned is not None and not isinstance(returned, dict):
        raise TypeError(f"`callback_on_step_end` should return a dict or None (got {type(returned).__name__}).")
    return call.noise(latents.shape[1:], (returned or {}).get("latents", latents), "callback_on_step_end's latents")
