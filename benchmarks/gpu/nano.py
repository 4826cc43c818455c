"""Nano with random bfloat16 weights beside diffusers, its reasoner, and the loading of weights."""

import os
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from benchmarks import decoding, denoising
from benchmarks.floor import Measured, Rate
from benchmarks.gpu.sizes import Finding, Findings, Size
from benchmarks.models import OFFLINE_TOKENIZER, Pair, build_pair, load_tokenizer
from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.layers.stack import LayerStack
from omni_models.loading.files import WeightFiles, write_weights
from omni_models.loading.quantization import quantize_layer
from omni_pipelines import Cosmos3ImagePipeline, TextPipeline

_LOADED_LAYERS = 16

Rows = Mapping[str, denoising.Row | decoding.Row]

IMAGES: Rows = {
    "image 320x192": denoising.Row(320, 192, decoded=True),
    "image 320x192, graphs": denoising.Row(320, 192, decoded=True, cuda_graphs=True),
    "image 832x480": denoising.Row(832, 480, decoded=True),
    "image 832x480, graphs": denoising.Row(832, 480, decoded=True, cuda_graphs=True),
    "image 1280x720": denoising.Row(1280, 720, decoded=True),
    "image 1280x720, graphs": denoising.Row(1280, 720, decoded=True, cuda_graphs=True),
}
CLIPS: Rows = {
    "189 frames 320x192": denoising.Row(320, 192, frames=189, decoded=True),
    "189 frames 1280x720, 3 steps, latents": denoising.Row(1280, 720, frames=189, steps=3),
    "decode 33 frames 1280x720": decoding.Row(1280, 720, frames=33),
}
COMPILED: Rows = {
    "image 320x192, compiled": denoising.Row(320, 192, decoded=True, compiler="inductor"),
    "image 832x480, compiled": denoising.Row(832, 480, decoded=True, compiler="inductor"),
}


def build(size: Size) -> Pair:
    return build_pair(size.transformer, size.vae, load_tokenizer(OFFLINE_TOKENIZER), "cuda", torch.bfloat16)


def quantized_copy(exact: Cosmos3ImagePipeline, quantize: str) -> Cosmos3ImagePipeline:
    """The pipeline as `quantize` would load it. The weights never pass through a file."""
    with torch.device("meta"):
        transformer = Cosmos3VFMTransformer(**exact.transformer.spec.model_dump()).eval().requires_grad_(False)
    transformer.load_state_dict(exact.transformer.state_dict(), assign=True)
    for layer in [*transformer.text_layers, *transformer.gen_layers]:
        quantize_layer(layer, quantize)
    transformer.quantization = quantize
    pipeline = Cosmos3ImagePipeline.from_pipe(exact, transformer=transformer.to(exact.device))
    pipeline.sessions.limit(max_bytes=0)
    return pipeline


def rows(named: Rows, size: Size) -> Findings:
    pair = build(size)
    for name, row in named.items():
        rate, repeats = Rate("cuda", torch.bfloat16, size.product_side), size.most_repeats if row.frames == 1 else 1
        torch.cuda.reset_peak_memory_stats()
        if isinstance(row, denoising.Row):
            result = denoising.measure(size.denoising_row(row), pair, rate, repeats)
        else:
            result = decoding.measure(size.decoding_row(row), pair.ours.vae, rate, repeats)
        yield _finding(name, result)


def _finding(name: str, result: Measured) -> Finding:
    comparison = result.comparison
    finding = {
        "name": name,
        "seconds": [round(seconds, 3) for seconds in comparison.ours],
        "diffusers' seconds": [round(seconds, 3) for seconds in comparison.theirs],
        "times faster": round(statistics.median(comparison.speedups), 2),
        "floor's seconds": round(result.floor, 3),
        "relative L2": f"{comparison.error:.1e}",
        "peak GiB of both": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }
    return finding if result.agrees else finding | {"error": "The outputs differ."}


def text(size: Size) -> Findings:
    """The reasoner's decoding, which is what upsampling a prompt costs."""
    pipeline = build(size).ours
    prompt = list(range(size.text_lengths[0]))
    for cuda_graphs in (False, True):
        llm = TextPipeline.from_pipe(pipeline, cuda_graphs=cuda_graphs, max_batch_tokens=len(prompt))
        # The first call warms up, and leaves the prompt in the cache.
        *_, result = (llm([prompt], max_new_tokens=size.new_tokens, temperature=1.0, seed=0) for _ in range(2))
        rate = len(result.token_ids[0]) / result.seconds
        yield {"name": "one request, graphs" if cuda_graphs else "one request", "tokens a second": round(rate, 1)}
        llm.clear_cache()


def loading(size: Size) -> Findings:
    """Layers from a memory map to the GPU, on our threads and on one."""
    shape = (size.loaded_bytes // 4 // _LOADED_LAYERS,)
    with TemporaryDirectory() as folder:
        write_weights(Path(folder), {str(index): torch.ones(shape) for index in range(_LOADED_LAYERS)}, "5GB")
        os.sync()
        files = WeightFiles(Path(folder))
        torch.ones(1).cuda()
        for source in ("the file cache", "the disk"):
            seconds = {}
            for name, stack in (("one thread", nn.ModuleList), ("our threads", LayerStack)):
                if source == "the disk":
                    _drop_from_cache(Path(folder))
                layers = stack(nn.ParameterList([weight]) for weight in files.read(files.shapes).values())
                started = time.perf_counter()
                layers.cuda()
                torch.cuda.synchronize()
                seconds[name] = round(time.perf_counter() - started, 3)
            yield {"name": f"{size.loaded_bytes} bytes from {source}", "seconds": seconds}


def _drop_from_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
