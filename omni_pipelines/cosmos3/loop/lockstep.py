"""Keeps the processes of a parallel call on the same step. One that went its own way would leave the rest waiting."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omni_models import Branch
from omni_pipelines.cosmos3.inputs.requests import Request
from omni_pipelines.cosmos3.loop.call import Call


def require_same_call(call: Call[Request], branches: Sequence[Branch], timesteps: list[float]) -> None:
    if (ranks := call.pipeline.transformer.ranks) is None:
        return
    guidance = call.request.model_dump(include={"guidance_scale", "guidance_interval", "control_guidance"})
    starts = [segment.latents.flatten()[-64:].tolist() for segment in branches[0].segments if segment.noisy_runs]
    texts = [(branch.text_ids.tolist(), branch.layout) for branch in branches]
    digest = zlib.crc32(repr((guidance, starts, texts, timesteps, call.record()["cache"])).encode())
    if sum(ranks.largest([digest, -digest])):
        raise ValueError("Every process has to make the same call, but their prompts, noise or settings differ.")


@contextmanager
def together(call: Call[Request]) -> Iterator[None]:
    """Around a callback: if it interrupts or fails on one process, the call ends on all."""
    if (ranks := call.pipeline.transformer.ranks) is None:
        yield
        return
    try:
        yield
    except BaseException:
        ranks.largest([1, 0])
        raise
    failed, interrupted = ranks.largest([0, int(call.pipeline.interrupt)])
    if failed:
        raise InterruptedError("`callback_on_step_end` failed on another process.")
    call.pipeline._interrupt = bool(interrupted)
