"""Keeps the processes of a parallel call on the same step. One that went its own way would leave the rest waiting."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from omni_models import Branch
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.call import Call

_SAMPLED = 61


def require_same_call(call: Call[Request], branches: Sequence[Branch], timesteps: list[float]) -> None:
    if (ranks := call.pipeline.transformer.ranks) is None:
        return
    settings = call.request.model_dump(exclude=call.request.unsaved)
    texts = [(branch.text_ids.tolist(), branch.layout) for branch in branches]
    digest = zlib.crc32(repr((settings, texts, timesteps, call.record()["cache"])).encode())
    if sum(ranks.largest([digest, -digest])):
        raise ValueError("Every process has to make the same call, but their prompts or settings differ.")
    # Two devices may round an encoded input differently, so these are compared loosely.
    own = torch.cat([_sample(segment.latents) for segment in branches[0].segments])
    differs = not torch.allclose(own, torch.tensor(ranks.first_ranks(own.tolist())), 0.05, 0.05, equal_nan=True)
    if ranks.largest([int(differs)])[0]:
        raise ValueError("Every process has to make the same call, but their noise or input media differ.")


def _sample(latents: Tensor) -> Tensor:
    """Some values from every frame, since a given one may lie anywhere."""
    frames = latents.movedim(2, 0).flatten(1)
    return frames[:, :: max(1, frames.shape[1] // _SAMPLED)].flatten().float().cpu()


@contextmanager
def together(call: Call[Request]) -> Iterator[None]:
    """Around a callback: if it interrupts or fails on one process, the call ends on all."""
    if (ranks := call.pipeline.transformer.ranks) is None:
        yield
        return
    try:
        yield
    except BaseException:
        ranks.largest([1, 0, 0, 0])
        raise
    scale = zlib.crc32(repr(float(call.pipeline.guidance_scale)).encode())
    failed, interrupted, *scales = ranks.largest([0, int(call.pipeline.interrupt), scale, -scale])
    if failed:
        raise InterruptedError("`callback_on_step_end` failed on another process.")
    if sum(scales):
        raise ValueError("`callback_on_step_end` has to set the same `_guidance_scale` on every process.")
    call.pipeline._interrupt = bool(interrupted)
