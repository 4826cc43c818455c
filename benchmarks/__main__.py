"""Times each row beside its peer, in turns and after a warm-up, and checks that the outputs agree."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Literal

import torch
import tyro
from torch import Tensor

from benchmarks import configs, decoding, denoising, qwen, text, worlds
from benchmarks.batch import batch_row
from benchmarks.captions import caption_of_length
from benchmarks.comparison import compare
from benchmarks.floor import Measured, Rate
from benchmarks.machine import describe_machine
from benchmarks.models import TOKENIZER, Pair, build_vae, load_pair, quarter_checkpoint
from benchmarks.playing import play_row
from benchmarks.serving import serve_row
from benchmarks.sharing import mixed_row, threads_row
from benchmarks.step_plans import plan_row
from benchmarks.training import train_row
from omni_pipelines import Cosmos3ImagePipeline
from omni_pipelines.apps.comparison import TOLERANCES

_ON_MINI = {"batch": batch_row, "threads": threads_row, "serve": serve_row, "plan": plan_row, "world-play": play_row}
ROWS = (*denoising.ROWS, *decoding.ROWS, *_ON_MINI, "edit", "mixed", "train", *worlds.ROWS, *text.ROWS, *qwen.ROWS)


def _edit(cold: Cosmos3ImagePipeline, repeats: int) -> bool:
    """Against our own cold call. Each edit is new, so the warm side always has a tail to compute."""
    warm = type(cold)(**cold.components, enable_safety_checker=False)
    warm.set_progress_bar_config(disable=True)
    opening = caption_of_length(cold.text_tokenizer, 1550)

    def edits(pipeline: Cosmos3ImagePipeline) -> Callable[[], Tensor]:
        prompts = (f"{opening} The cube is number {number}." for number in count())
        small = partial(pipeline, width=112, height=80, num_inference_steps=1, guidance_scale=6.0, output_type="latent")
        return lambda: small(next(prompts), denoising.FLAWS, seed=0, recipe="diffusers").images

    here, there = edits(warm), edits(cold)
    here(), there()
    print(replace(result := compare(here, there, 3 * repeats), peer="cold"))
    return result.error <= TOLERANCES[cold.dtype]


def _report(result: Measured) -> bool:
    print(result)
    return result.agrees


def main(
    rows: tyro.conf.Positional[tuple[str, ...]] = ROWS,
    repeats: int = 3,
    dtype: Literal["float32", "bfloat16"] = "float32",
    overrides: tyro.conf.OmitArgPrefixes[denoising.Overrides] = denoising.AS_DEFINED,
    tokenizer: str = TOKENIZER,
) -> None:
    """Time rows on the CPU. Use an otherwise idle machine.

    Args:
        rows: See docs/performance.md.
        repeats: Timed runs of each side.
        dtype: For the rows of `quarter` and of the VAE.
        tokenizer: A Hub id, or a folder for a machine with no network.
    """
    if unknown := set(rows) - set(ROWS):
        sys.exit(f"There is no row {min(unknown)}. The rows are {', '.join(ROWS)}.")
    precision = getattr(torch, dtype)
    print(describe_machine())

    def quarter() -> Pair:
        return load_pair(quarter_checkpoint(tokenizer), precision)

    def agrees(name: str) -> bool:
        print(f"{overrides.title(name)}: ", end="", flush=True)
        if name in denoising.ROWS:
            row = overrides.apply(denoising.ROWS[name])
            return _report(denoising.measure(row, quarter(), Rate("cpu", precision), repeats))
        if name in decoding.ROWS:
            vae = build_vae(configs.VAE, "cpu", precision)
            return _report(decoding.measure(decoding.ROWS[name], vae, Rate("cpu", precision), repeats))
        if name == "edit":
            return _edit(quarter().ours, repeats)
        if name == "train":
            return train_row(quarter(), repeats)
        if name in worlds.ROWS:
            return worlds.ROWS[name](worlds.as_world_model(quarter().ours), repeats)
        if name == "mixed":
            return mixed_row(quarter().ours, repeats)
        return {**_ON_MINI, **text.ROWS, **qwen.ROWS}[name](repeats)

    if differing := [name for name in rows if not agrees(name)]:
        sys.exit(f"The outputs differ in {', '.join(differing)}.")


if __name__ == "__main__":
    tyro.cli(main)
