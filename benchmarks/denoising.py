"""The rows that generate an image or a video, here and in diffusers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from benchmarks.captions import caption_of_length
from benchmarks.comparison import compare
from benchmarks.floor import Measured, Rate, denoising_flops
from benchmarks.models import Pair
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, SeaCacheConfig
from omni_pipelines.media.text_files import read_text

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

    def arguments(self, tokenizer: PreTrainedTokenizerFast) -> dict[str, Any]:
        """What every side is called with."""
        return {
            "prompt": _text(self.prompt, tokenizer),
            "negative_prompt": _text(self.negative, tokenizer),
            "width": self.width,
            "height": self.height,
            "num_frames": self.frames,
            "num_inference_steps": self.steps,
            "guidance_scale": 6.0,
            "output_type": "pt" if self.decoded else "latent",
        }

    def noise(self) -> Tensor:
        """Starting latents that bfloat16 holds exactly, so that every dtype starts from the same ones."""
        shape = (1, 48, self.frames // 4 + 1, self.height // 16, self.width // 16)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()


def _text(text: str | int, tokenizer: PreTrainedTokenizerFast) -> str:
    return text if isinstance(text, str) else caption_of_length(tokenizer, text)


ROWS = {
    "short": Row(256, 256, CUBE),
    "short-compiled": Row(256, 256, CUBE, compiler="inductor"),
    "caption": Row(832, 480),
    "clip": Row(320, 192, negative=2900, frames=33),
    "long": Row(320, 192, CUBE, frames=189, steps=10),
    "seacache": Row(832, 480, sea_cache=True),
}


@dataclass(frozen=True)
class Overrides:
    """Changes to the rows that generate an image or a video."""

    caption: Path | None = None
    """A file to use in place of the built-in 1,550-token caption."""
    negative: Path | None = None
    """The same for the 2,900-token negative prompt."""
    steps: int | None = None
    """Fewer steps, for tuning. The text then weighs more, so the result is not the row's figure."""

    def apply(self, row: Row) -> Row:
        if self.caption and isinstance(row.prompt, int):
            row = replace(row, prompt=read_text(self.caption))
        if self.negative and isinstance(row.negative, int):
            row = replace(row, negative=read_text(self.negative))
        return replace(row, steps=self.steps or row.steps)

    def title(self, name: str) -> str:
        if name in ROWS and self.steps not in (None, ROWS[name].steps):
            return f"{name} (for tuning only: {self.steps} of its {ROWS[name].steps} steps)"
        return name


AS_DEFINED = Overrides()


def our_call(pipeline: Cosmos3ImagePipeline, row: Row) -> Callable[..., Any]:
    """The row on our side. The call takes changes to the row's arguments, and returns the pipeline's output."""
    arguments = row.arguments(pipeline.text_tokenizer)
    arguments["recipe"] = "diffusers"
    if row.frames > 1:
        return partial(Cosmos3VideoPipeline.from_pipe(pipeline), **arguments)
    del arguments["num_frames"]
    return partial(pipeline, **arguments)


def diffusers_call(pipeline: diffusers.Cosmos3OmniPipeline, row: Row) -> Callable[..., Tensor]:
    """The same in diffusers. The call returns a tensor in our layout."""
    arguments = row.arguments(pipeline.text_tokenizer)

    def call(**changes: Any) -> Tensor:
        video = pipeline(**arguments | changes, generator=torch.Generator().manual_seed(0)).video
        return video[None] if row.decoded and row.frames > 1 else video

    return call


def measure(row: Row, pair: Pair, rate: Rate, repeats: int) -> Measured:
    _configure(pair, row)
    here, there = partial(our_call(pair.ours, row), seed=0), diffusers_call(pair.theirs, row)

    # These calls are also the warm-up.
    prompt_tokens = here(num_inference_steps=1, guidance_scale=1).stats.text_tokens_computed
    negative_tokens = here(num_inference_steps=1).stats.text_tokens_computed - prompt_tokens
    full_steps = here().stats.passes_run // 2 if row.sea_cache else row.steps
    there(num_inference_steps=1)

    comparison = compare(lambda: here()[0], there, repeats, before=rate.sample)
    media_tokens = math.ceil(row.width / 32) * math.ceil(row.height / 32) * (row.frames // 4 + 1)
    flops = denoising_flops(pair.ours.transformer.spec, [prompt_tokens, negative_tokens], media_tokens, full_steps)
    return Measured(comparison, flops, rate)


def _configure(pair: Pair, row: Row) -> None:
    """Rows share a pair, so this also undoes what the last one set."""
    for model in (pair.ours.transformer, pair.theirs.transformer):
        if model.is_cache_enabled:
            model.disable_cache()
        if row.sea_cache:
            model.enable_cache(SeaCacheConfig())
    pair.ours.transformer.graph_runner = None
    if row.compiler:
        pair.ours.compile(backend=row.compiler)
    if row.cuda_graphs:
        pair.ours.enable_cuda_graphs()
