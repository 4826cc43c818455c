"""How far our decoded images and videos are from diffusers' on `quarter`: `python -m benchmarks.parity`."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor

from benchmarks import denoising
from benchmarks.denoising import Row
from benchmarks.machine import describe_machine
from benchmarks.models import TOKENIZER, load_pair, quarter_checkpoint
from omni_pipelines.apps.comparison import TOLERANCES, relative_error

Outputs = dict[str, Tensor]


class _Recorder:
    """A step callback that keeps the last latents. A random VAE could hide their differences in the pixels."""

    def __call__(self, pipeline: Any, step: int, timestep: Tensor, tensors: Outputs) -> Outputs:
        self.latents = tensors["latents"].flatten()
        return tensors


def _generate(folder: Path, row: Row, dtype: torch.dtype) -> tuple[Outputs, Outputs]:
    """Our outputs and diffusers', from the same noise."""
    pair, recorder = load_pair(folder, dtype), _Recorder()
    pixels = denoising.our_call(pair.ours, row)(latents=row.noise(), callback_on_step_end=recorder)[0]
    ours = {"pixels": pixels, "latents": recorder.latents}
    pixels = denoising.diffusers_call(pair.theirs, row)(latents=row.noise(), callback_on_step_end=recorder)
    return ours, {"pixels": pixels, "latents": recorder.latents}


def agrees(folder: Path, row: Row) -> bool:
    """Prints relative L2 distances from diffusers' float32 result. In bfloat16, ours may not exceed diffusers' own."""
    ours_float32, reference = _generate(folder, row, torch.float32)
    ours_bfloat16, theirs_bfloat16 = _generate(folder, row, torch.bfloat16)
    verdicts = []
    for name, expected in reference.items():
        exact = relative_error(ours_float32[name], expected)
        ours = relative_error(ours_bfloat16[name], expected)
        theirs = relative_error(theirs_bfloat16[name], expected)
        print(f"  {name}: ours in float32 {exact:.1e}; in bfloat16, ours {ours:.2e} and diffusers {theirs:.2e}")
        verdicts.append(exact <= TOLERANCES[torch.float32] and ours <= theirs)
    return all(verdicts)


def main(
    rows: tyro.conf.Positional[tuple[Literal["short", "caption", "clip", "long"], ...]] = ("caption", "clip"),
    overrides: tyro.conf.OmitArgPrefixes[denoising.Overrides] = denoising.AS_DEFINED,
    tokenizer: str = TOKENIZER,
) -> None:
    """Print relative L2 distances from diffusers in float32. Nothing is timed, so the machine may be busy.

    Args:
        rows: `caption` is an image and `clip` is a video. See docs/performance.md.
        tokenizer: A Hub id, or a folder for a machine with no network.
    """
    print(describe_machine())
    differing = []
    for name in rows:
        print(f"{overrides.title(name)}:", flush=True)
        row = replace(overrides.apply(denoising.ROWS[name]), decoded=True)
        if not agrees(quarter_checkpoint(tokenizer), row):
            differing.append(name)
    if differing:
        sys.exit(f"Our outputs are too far from diffusers' float32 result in {', '.join(differing)}.")


if __name__ == "__main__":
    tyro.cli(main)
