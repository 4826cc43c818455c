"""The rows that draw a picture or a clip, here and in diffusers."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.captions import caption_of_length
from benchmarks.floor import Measured, Rate, denoising_flops
from benchmarks.models import Pair
from omni_pipelines import Cosmos3VideoPipeline, SeaCacheConfig
from omni_pipelines.apps.comparison import compare, diffusers_twin

CUBE, FLAWS = "A red cube on a white table, studio lighting.", "blurry, distorted"


@dataclass(frozen=True)
class Row:
    width: int
    height: int
    prompt: str | int = 1550  # a text, or the tokens of a caption to make up
    negative: str | int = FLAWS
    frames: int = 1
    steps: int = 35
    decoded: bool = False
    sea_cache: bool = False  # with its defaults, on both sides
    cuda_graphs: bool = False
    compiler: str | None = None  # a backend of torch.compile, for our side; the warm-up pays for compiling


ROWS = {
    "short": Row(256, 256, CUBE),
    "short-compiled": Row(256, 256, CUBE, compiler="inductor"),
    "caption": Row(832, 480),
    "clip": Row(320, 192, negative=2900, frames=33),
    "long": Row(320, 192, CUBE, frames=189, steps=10),
    "seacache": Row(832, 480, sea_cache=True),
}


def measure(row: Row, pair: Pair, rate: Rate, repeats: int) -> Measured:
    _configure(pair, row)
    ours, theirs = pair.ours, diffusers_twin(*pair)
    pipeline = ours if row.frames == 1 else partial(Cosmos3VideoPipeline.from_pipe(ours), num_frames=row.frames)
    prompt, negative = (
        text if isinstance(text, str) else caption_of_length(ours.text_tokenizer, text)
        for text in (row.prompt, row.negative)
    )
    arguments: dict[str, Any] = {
        "prompt": prompt,
        "negative_prompt": negative,
        "width": row.width,
        "height": row.height,
        "guidance_scale": 6.0,
        "output_type": "pt" if row.decoded else "latent",
    }

    def here(steps: int, **changes: Any) -> Any:
        return pipeline(**arguments | changes, num_inference_steps=steps, seed=0, recipe="diffusers")

    def there(steps: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        video = theirs(**arguments, num_inference_steps=steps, num_frames=row.frames, generator=generator)
        return video[None] if row.decoded and row.frames > 1 else video

    # These calls are also the warm-up.
    prompt_tokens = here(1, guidance_scale=1).stats.text_tokens_computed
    negative_tokens = here(1).stats.text_tokens_computed - prompt_tokens
    full_steps = here(row.steps).stats.passes_run // 2 if row.sea_cache else row.steps
    there(1)

    comparison = compare(lambda: here(row.steps)[0], partial(there, row.steps), repeats, before=rate.sample)
    media_tokens = math.ceil(row.width / 32) * math.ceil(row.height / 32) * (row.frames // 4 + 1)
    flops = denoising_flops(ours.transformer.spec, [prompt_tokens, negative_tokens], media_tokens, full_steps)
    return Measured(comparison, flops, rate)


def _configure(pair: Pair, row: Row) -> None:
    """Rows share a pair, so this also undoes what the last one set."""
    for model in (pair.ours.transformer, pair.stock_transformer):
        if model.is_cache_enabled:
            model.disable_cache()
        if row.sea_cache:
            model.enable_cache(SeaCacheConfig())
    pair.ours.transformer.fixed = None
    if row.compiler:
        pair.ours.compile(backend=row.compiler)
    if row.cuda_graphs:
        pair.ours.enable_cuda_graphs()
