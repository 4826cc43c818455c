"""189 frames at 1280×720 take minutes, so their time is estimated from a few timed steps and a whole decode."""

import statistics
import time
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

import omni_kernels as kernels
from benchmarks import denoising
from benchmarks.gpu import nano
from benchmarks.gpu.sizes import Findings, Size
from omni_models.vae.wan import decode_video
from omni_pipelines import Cosmos3ImagePipeline

ROW = denoising.Row(1280, 720, frames=189)


def estimates(size: Size) -> Findings:
    row = size.denoising_row(ROW)
    pipelines = {"bfloat16": nano.build(size).ours}
    exact = pipelines["bfloat16"]
    if kernels.has_fp8_matmul(exact.device):
        pipelines["fp8-dynamic"] = nano.quantized_copy(exact, "fp8-dynamic")

    decode = None
    for name, pipeline in pipelines.items():
        timed_steps = 5 if pipeline.transformer.quantization else 3
        steps, latents = _time_steps(pipeline, replace(row, steps=timed_steps))
        decode = decode or _time_decode(pipeline, latents)
        is_quantized = [pipeline.transformer.quantizes_step(step, ROW.steps, exact.device) for step in range(ROW.steps)]
        total = decode + sum(statistics.median(steps[kind]) for kind in is_quantized)
        yield {
            "name": f"189 frames 1280x720, {name}",
            "seconds of full-precision steps": [round(seconds, 3) for seconds in steps[False]],
            "seconds of 8-bit steps": [round(seconds, 3) for seconds in steps[True]],
            "seconds of the decode": round(decode, 2),
            f"estimated seconds for {ROW.steps} steps": round(total, 1),
        }


def _time_steps(pipeline: Cosmos3ImagePipeline, row: denoising.Row) -> tuple[dict[bool, list[float]], torch.Tensor]:
    """The seconds of each step, by whether it multiplies in 8 bits. The first step of each kind only warms up."""
    ends = [time.perf_counter()]

    def note(*_: Any) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    latents = denoising.our_call(pipeline, row)(seed=0, callback_on_step_end=note)[0]
    steps: dict[bool, list[float]] = {False: [], True: []}
    for step, (start, end) in enumerate(pairwise(ends)):
        steps[pipeline.transformer.quantizes_step(step, row.steps, pipeline.device)].append(end - start)
    return {kind: seconds[1:] for kind, seconds in steps.items()}, latents[0]


def _time_decode(pipeline: Cosmos3ImagePipeline, latents: torch.Tensor) -> float:
    """Up to the pixels' arrival on the host, in float32."""
    list(decode_video(pipeline.vae, latents[:, :4]))
    torch.cuda.synchronize()
    started = time.perf_counter()
    for chunk in decode_video(pipeline.vae, latents):
        chunk.cpu()
    return time.perf_counter() - started
