"""Nano with 8-bit matmuls, beside the same pipeline in bfloat16. Both replay CUDA graphs where they can."""

import statistics
from functools import partial

import torch

import omni_kernels as kernels
from benchmarks import denoising
from benchmarks.comparison import compare
from benchmarks.gpu import nano
from benchmarks.gpu.sizes import Finding, Findings, Size
from omni_models.cosmos3.transformer import FULL_PRECISION_STEPS
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import TOLERANCES

_IMAGES = {
    "image 832x480": denoising.Row(832, 480, decoded=True),
    "image 1280x720": denoising.Row(1280, 720, decoded=True),
}
ROWS = {
    "fp8-dynamic": _IMAGES | {"189 frames 320x192": denoising.Row(320, 192, frames=189, decoded=True)},
    "int8-dynamic": _IMAGES,
}


def rows(size: Size) -> Findings:
    exact = nano.build(size).ours.enable_cuda_graphs()
    for kind, named in ROWS.items():
        if kind == "fp8-dynamic" and not kernels.has_fp8_matmul(exact.device):
            continue
        quantized = nano.quantized_copy(exact, kind).enable_cuda_graphs()
        for name, row in named.items():
            repeats = size.most_repeats if row.frames == 1 else 1
            for edge, policy in ((FULL_PRECISION_STEPS, ""), (0, " in every step")):
                quantized.transformer.full_precision_steps = edge
                yield _finding(f"{name}, {kind}{policy}", quantized, exact, size.denoising_row(row), repeats)
        del quantized


def _finding(
    name: str, quantized: Cosmos3ImagePipeline, exact: Cosmos3ImagePipeline, row: denoising.Row, repeats: int
) -> Finding:
    ours, theirs = (partial(denoising.our_call(pipeline, row), seed=0) for pipeline in (quantized, exact))
    ours(num_inference_steps=min(row.steps, 4))  # Four steps warm up both kinds of step.
    theirs(num_inference_steps=1)
    comparison = compare(lambda: ours()[0], lambda: theirs()[0], repeats)
    finding = {
        "name": name,
        "seconds": [round(seconds, 3) for seconds in comparison.ours],
        "seconds in bfloat16": [round(seconds, 3) for seconds in comparison.theirs],
        "times faster": round(statistics.median(comparison.speedups), 2),
        "relative L2": f"{comparison.error:.1e}",
    }
    agrees = comparison.error <= 2 * TOLERANCES[torch.bfloat16]
    return finding if agrees else finding | {"error": "The outputs differ."}
