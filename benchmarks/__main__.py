"""Times each row beside diffusers, in turns and after a warm-up, and checks that the outputs agree."""

import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
import tyro
from diffusers import AutoencoderKLWan
from torch import Tensor

from benchmarks import configs, text
from benchmarks.batch import batch_row
from benchmarks.captions import caption_of_length
from benchmarks.floor import Rate, counted_flops, denoising_flops
from benchmarks.models import TOKENIZER, build_pair, load_tokenizer
from omni_models.wan_vae import decode_images
from omni_pipelines import Cosmos3VideoPipeline, SeaCacheConfig
from omni_pipelines.comparison import TOLERANCES, Comparison, compare, diffusers_twin
from omni_pipelines.media.text_files import read_text

CUBE, FLAWS = "A red cube on a white table, studio lighting.", "blurry, distorted"


@dataclass(frozen=True)
class Row:
    width: int
    height: int
    caption: bool = True  # 1,550 tokens, or else the cube
    frames: int = 1
    long_negative: bool = False  # 2,900 tokens, or else a few words
    steps: int = 35
    sea_cache: bool = False  # with its defaults, on both sides
    full_size: bool = False  # Nano in bfloat16 on a GPU, decode included; or else `quarter` in float32 on the CPU
    compiled: bool = False  # ours; the warm-up pays for that


ROWS = {
    "short": Row(256, 256, caption=False),
    "caption": Row(832, 480),
    "clip": Row(320, 192, frames=33, long_negative=True),
    "long": Row(320, 192, caption=False, frames=189, steps=10),
    "seacache": Row(832, 480, sea_cache=True),
    "gpu-256p": Row(320, 192, full_size=True),
    "gpu-480p": Row(832, 480, full_size=True),
    "gpu-720p": Row(1280, 720, full_size=True),
    "gpu-video": Row(320, 192, frames=189, full_size=True),
}
ROWS |= {f"{name}-compiled": replace(ROWS[name], compiled=True) for name in ("short", "gpu-256p", "gpu-480p")}
CPU_ROWS = ("short", "short-compiled", "caption", "clip", "long", "seacache", "decode", "batch", "edit", *text.ROWS)


@cache
def _pair(tokenizer: str, full_size: bool) -> tuple[Any, Any]:
    if full_size:
        return build_pair(configs.NANO, configs.VAE, load_tokenizer(tokenizer), "cuda", torch.bfloat16)
    return build_pair(configs.QUARTER, configs.SMALL_VAE, load_tokenizer(tokenizer), "cpu", torch.float32)


def _denoising(row: Row, tokenizer: str, caption: Path | None, negative: Path | None, repeats: int) -> bool:
    ours, transformer = _pair(tokenizer, row.full_size)
    theirs = diffusers_twin(ours, transformer)
    for model in (ours.transformer, transformer):
        if model.is_cache_enabled:
            model.disable_cache()
        if row.sea_cache:
            model.enable_cache(SeaCacheConfig())
    ours.transformer.compiled = None
    if row.compiled:
        ours.compile()

    def long_text(path: Path | None, tokens: int) -> str:
        return read_text(path) if path else caption_of_length(ours.text_tokenizer, tokens)

    arguments: dict[str, Any] = {
        "prompt": long_text(caption, 1550) if row.caption else CUBE,
        "negative_prompt": long_text(negative, 2900) if row.long_negative else FLAWS,
        "width": row.width,
        "height": row.height,
        "guidance_scale": 6.0,
        "output_type": "pt" if row.full_size else "latent",
    }
    pipeline = ours if row.frames == 1 else partial(Cosmos3VideoPipeline.from_pipe(ours), num_frames=row.frames)

    def here(steps: int, **changes: Any) -> Any:
        return pipeline(**arguments | changes, num_inference_steps=steps, seed=0, recipe="diffusers")

    def there(steps: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        video = theirs(**arguments, num_inference_steps=steps, num_frames=row.frames, generator=generator)
        return video[None] if row.full_size and row.frames > 1 else video

    both, wanted = here(1).stats.text_tokens_computed, here(1, guidance_scale=1).stats.text_tokens_computed
    there(1)
    full_steps = here(row.steps).stats.passes_run // 2 if row.sea_cache else row.steps
    rate = Rate(ours.device.type, ours.dtype)
    result = compare(lambda: here(row.steps)[0], partial(there, row.steps), repeats, before=rate.sample)
    media_tokens = math.ceil(row.width / 32) * math.ceil(row.height / 32) * (row.frames // 4 + 1)
    flops = denoising_flops(ours.transformer.spec, [wanted, both - wanted], media_tokens, full_steps)
    return _report(result, flops, rate)


def _edit(tokenizer: str, repeats: int) -> bool:
    """Against our own cold call. Each edit is new, so the warm side always has a tail to compute."""
    cold = _pair(tokenizer, False)[0]
    cold.disable_cache()
    warm = type(cold)(**cold.components, enable_safety_checker=False)
    warm.set_progress_bar_config(disable=True)
    opening = caption_of_length(cold.text_tokenizer, 1550)

    def edits(pipeline: Any) -> Callable[[], Tensor]:
        prompts = (f"{opening} The cube is number {number}." for number in count())
        small = {"width": 112, "height": 80, "num_inference_steps": 1, "guidance_scale": 6.0, "output_type": "latent"}
        return lambda: pipeline(next(prompts), FLAWS, **small, seed=0, recipe="diffusers").images

    here, there = edits(warm), edits(cold)
    here(), there()
    print(replace(result := compare(here, there, 3 * repeats), peer="cold"))
    return result.error <= TOLERANCES[torch.float32]


def _decode(repeats: int) -> bool:
    torch.manual_seed(0)
    vae, latents = AutoencoderKLWan(**configs.VAE).eval().requires_grad_(False), torch.randn(1, 48, 1, 12, 20)
    here = partial(decode_images, vae, latents)

    def there() -> Tensor:
        return vae.decode(latents).sample[:, :, 0]

    flops, rate, _ = counted_flops(here), Rate("cpu", torch.float32), there()
    return _report(compare(here, there, repeats, before=rate.sample), flops, rate)


def _report(result: Comparison, flops: float, rate: Rate) -> bool:
    """Prints the row, and returns whether the outputs agree."""
    floor = flops / statistics.median(rate.samples)
    rates = f"{min(rate.samples) / 1e9:.0f} to {max(rate.samples) / 1e9:.0f} GFLOP/s"
    print(f"{result}; floor {floor:.3g} s at {rates}, and we run at {floor / statistics.median(result.ours):.0%} of it")
    return result.error <= TOLERANCES[rate.dtype]


def main(
    rows: tyro.conf.Positional[tuple[str, ...]] = CPU_ROWS,
    repeats: int = 3,
    caption: Path | None = None,
    negative: Path | None = None,
    tokenizer: str = TOKENIZER,
) -> None:
    """Time rows against diffusers. Use an otherwise idle machine.

    Args:
        rows: See docs/performance.md.
        repeats: Timed runs of each side.
        caption: A file to use in place of the built-in 1,550-token caption.
        negative: The same for the 2,900-token negative prompt.
        tokenizer: A Hub id, or a folder for a machine with no network.
    """
    runs: dict[str, Callable[[int], bool]] = {
        name: partial(_denoising, row, tokenizer, caption, negative) for name, row in ROWS.items()
    }
    runs |= {"decode": _decode, "batch": batch_row, "edit": partial(_edit, tokenizer), **text.ROWS}
    if unknown := set(rows) - runs.keys():
        sys.exit(f"There is no row {min(unknown)}. The rows are {', '.join(runs)}.")
    differing = []
    for name in rows:
        print(f"{name}: ", end="", flush=True)
        if not runs[name](repeats):
            differing.append(name)
    if differing:
        sys.exit(f"The outputs differ in {', '.join(differing)}.")


tyro.cli(main)
