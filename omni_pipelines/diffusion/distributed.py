"""Keeps the processes of a parallel call on the same step. One that went its own way would leave the rest waiting."""

import zlib

import torch
from torch import Tensor

from omni_models.runtime.ranks import Ranks
from omni_pipelines.diffusion.state import DenoiseState
from omni_pipelines.spec.errors import ArgumentError

_VALUES_PER_FRAME = 61


def require_same_request(ranks: Ranks, state: DenoiseState) -> None:
    branches = [state.main, *(guidance.branch for guidance in state.guidance)]
    texts = [(branch.text_ids.tolist(), branch.layout) for branch in branches]
    step_cache = state.step_cache and state.step_cache.config
    digest = _checksum((state.request.shared_settings(), texts, state.times, step_cache))
    if not ranks.all_equal(digest):
        raise ValueError("Every process has to make the same call, but their prompts or settings differ.")

    # Two devices may round an encoded input differently, so the latents are compared loosely.
    own = torch.cat([_some_values(latents) for latents in state.latents])
    first = torch.tensor(ranks.broadcast(own.tolist()))
    differs = not torch.allclose(own, first, rtol=0.05, atol=0.05, equal_nan=True)
    if ranks.all_reduce_max([int(differs)])[0]:
        raise ValueError("Every process has to make the same call, but their noise or input media differ.")


def call_back_together(ranks: Ranks, state: DenoiseState) -> None:
    """If the callback interrupts or fails on one process, the call ends on all."""
    try:
        state.call_back()
    except BaseException:
        ranks.all_reduce_max([1, 0])
        raise
    steering = state.steering
    failed, interrupted = ranks.all_reduce_max([0, int(steering.interrupt)])
    if failed:
        raise InterruptedError("`callback_on_step_end` failed on another process.")
    if not ranks.all_equal(_checksum(float(steering.guidance_scale or 0))):
        raise ArgumentError("`callback_on_step_end` has to set the same `_guidance_scale` on every process.")
    steering.interrupt = bool(interrupted)


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())


def _some_values(latents: Tensor) -> Tensor:
    """Values from every frame, since a given frame may lie anywhere."""
    frames = latents.movedim(2, 0).flatten(1)
    stride = max(1, frames.shape[1] // _VALUES_PER_FRAME)
    return frames[:, ::stride].flatten().float().cpu()
