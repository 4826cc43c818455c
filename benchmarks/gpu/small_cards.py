"""Nano's default image as on an 8 GiB card and its 480p video as on a 12 GiB one, beside resident weights.

Random weights are written to a temporary folder, since layers are streamed from files.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks import denoising
from benchmarks.gpu.sizes import Finding, Findings, Size
from benchmarks.models import OFFLINE_TOKENIZER, load_ours, write_checkpoint
from omni_pipelines.apps.comparison import TOLERANCES, relative_error, timed

ROWS = {
    "image 960x960": denoising.Row(960, 960, decoded=True),
    "189 frames 832x480": denoising.Row(832, 480, negative=2900, frames=189, decoded=True),
}
MOST_SLOWDOWN = 1.15  # of a video
_USABLE_SHARE = 0.95  # as `device_map="auto"` takes of a card's free memory


class Run(NamedTuple):
    pixels: Tensor
    seconds: float
    peak: int
    way: Any


def rows(size: Size) -> Findings:
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_checkpoint(folder, size.transformer, size.vae, OFFLINE_TOKENIZER)
        capped = {}
        for (title, row), free in zip(ROWS.items(), size.free_on_small_cards, strict=True):
            budget = int(_USABLE_SHARE * free)
            with _allocator_capped(free):
                capped[title] = _run(folder, size.denoising_row(row), device_map="auto", max_memory={0: budget})
            yield _within(title, capped[title], free)

        for title, row in ROWS.items():  # These come last, since they fail on a card that really is small.
            row = size.denoising_row(row)
            is_timed = row.frames > 1 and row == ROWS[title]
            yield _beside(title, capped[title], _run(folder, row, device_map="cuda"), is_timed=is_timed)


@contextmanager
def _allocator_capped(nbytes: int) -> Iterator[None]:
    """The cap counts the gaps between torch's blocks too."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, nbytes / torch.cuda.get_device_properties().total_memory))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _run(folder: Path, row: denoising.Row, **options: Any) -> Run:
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    pipeline = load_ours(folder, torch.bfloat16, **options)
    call = denoising.our_call(pipeline, row)
    call(seed=0, num_inference_steps=2, output_type="np")  # It checks the kernels and pins the layers.
    pixels, seconds = timed(lambda: torch.from_numpy(call(seed=0, output_type="np")[0]))
    return Run(pixels, seconds, torch.cuda.max_memory_allocated(), pipeline.placement)


def _within(title: str, run: Run, free: int) -> Finding:
    finding = {
        "name": f"{title} with {free / 2**30:.1f} GiB free",
        "way": str(run.way),
        "seconds": round(run.seconds, 2),
        "peak GiB": round(run.peak / 2**30, 2),
        "estimate over peak": round(run.way.peak / run.peak, 2),
    }
    return finding if run.peak <= run.way.peak else finding | {"error": "The peak is above the estimate."}


def _beside(title: str, capped: Run, resident: Run, *, is_timed: bool) -> Finding:
    error, slowdown = relative_error(capped.pixels, resident.pixels), capped.seconds / resident.seconds
    finding = {
        "name": f"{title}, resident",
        "seconds": round(resident.seconds, 2),
        "times slower when capped": round(slowdown, 2),
        "relative L2": f"{error:.1e}",  # cuDNN may choose other algorithms for the VAE where it has less room.
    }
    if not error <= TOLERANCES[torch.bfloat16]:
        return finding | {"error": "The outputs differ."}
    if is_timed and slowdown > MOST_SLOWDOWN:
        return finding | {"error": f"Streaming is more than {MOST_SLOWDOWN} times slower."}
    return finding
