"""The rows at full size: `python -m benchmarks.full_size edge-warm`. Linux only, for its peak memory.

Random bfloat16 weights of the full size are written to a temporary folder, and removed afterwards.
"""

import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
import tyro
from torch import Tensor

from benchmarks import configs
from benchmarks.comparison import compare
from benchmarks.denoising import ROWS, Row, diffusers_call, our_call
from benchmarks.machine import describe_machine, fastest_peer_dtype
from benchmarks.models import TOKENIZER, load_diffusers, load_ours, write_checkpoint
from omni_pipelines.apps.comparison import TOLERANCES, Comparison, relative_error, timed

COLD = replace(ROWS["short"], steps=2)
WARM = replace(ROWS["short"], steps=10)


def resident_mib(field: Literal["VmRSS", "VmHWM"]) -> float:
    """Now, or at its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _ours(folder: Path, row: Row, *, low_memory: bool) -> Callable[..., Tensor]:
    call = our_call(load_ours(folder, torch.bfloat16, low_memory=low_memory), row)
    return lambda **changes: call(**changes, seed=0).images


def _diffusers(folder: Path, row: Row) -> Callable[..., Tensor]:
    pipeline = load_diffusers(folder, fastest_peer_dtype())
    # In its favour: it encodes a blank image only for its shape.
    pipeline._encode_video = lambda pixels: torch.zeros_like(row.noise())
    return diffusers_call(pipeline, row)


def _run_cold(folder: Path, ours: bool, repeats: int) -> tuple[Any, list[float], float]:
    """The latents, the seconds of each call, and the process's peak resident size in GiB, mapped files included."""
    job = _ours(folder, COLD, low_memory=True) if ours else _diffusers(folder, COLD)
    runs = [timed(job) for _ in range(repeats)]
    return runs[0][0].float().numpy(), [seconds for _, seconds in runs], resident_mib("VmHWM") / 1024


def _apart(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def cold_row(name: str, folder: Path, repeats: int) -> None:
    """Each side runs in a new process. Its first call is timed too, since paging the weights in is part of the work."""
    latents, seconds, peak = _apart(_run_cold, folder, True, repeats)
    print(f"{name}: ours {', '.join(f'{one:.1f}' for one in seconds)} s, peak {peak:.2f} GiB", flush=True)
    if name == "edge":  # diffusers would need 30 GiB for Nano
        expected, their_seconds, their_peak = _apart(_run_cold, folder, False, repeats)
        result = Comparison(seconds, their_seconds, relative_error(torch.tensor(latents), torch.tensor(expected)))
        print(f"{result}; its peak is {their_peak:.2f} GiB, and ours is {peak / their_peak:.0%} of that")


def warm_row(name: str, folder: Path, repeats: int) -> None:
    """Both sides take turns in one process. One step pages every weight in."""
    here, there = _ours(folder, WARM, low_memory=False), _diffusers(folder, WARM)
    here(num_inference_steps=1)
    there(num_inference_steps=1)
    result = compare(here, there, repeats)
    print(f"{name}: {result}")
    if not result.error <= TOLERANCES[torch.bfloat16]:
        sys.exit("The outputs differ.")


def _run_within(folder: Path, budget: str) -> tuple[str, float, float]:
    pipeline = load_ours(folder, torch.bfloat16, device_map="auto", max_memory={"cpu": budget})
    _, seconds = timed(lambda: our_call(pipeline, replace(COLD, decoded=True))(seed=0).images)
    return str(pipeline.placement), seconds, resident_mib("VmHWM") / 1024


def budget_row(folder: Path, budget: str) -> None:
    """A new process loads the model with `device_map="auto"`, and draws and decodes one image."""
    way, seconds, peak = _apart(_run_within, folder, budget)
    print(f"within {budget}, {way}: {seconds:.1f} s, peak {peak:.2f} GiB")


def main(
    row: tyro.conf.Positional[Literal["edge", "edge-warm", "nano", "nano-auto"]],
    repeats: int | None = None,
    tokenizer: str = TOKENIZER,
    memory: str = "10GiB",
) -> None:
    """Time a short prompt at 256x256 in bfloat16. Use an otherwise idle machine.

    diffusers runs in float32 on a CPU without bfloat16 instructions.

    Args:
        row: `edge` and `nano` are two steps from a cold start. `edge-warm` is ten steps after a warm-up.
            `nano-auto` is `nano` with a decode, within `memory`.
        repeats: Timed calls of each side. The default is one for a cold row and three for the warm one.
        tokenizer: A Hub id, or a folder for a machine with no network.
        memory: The budget of `nano-auto`.
    """
    print(f"{describe_machine()}; diffusers in {fastest_peer_dtype()}", flush=True)
    config = configs.NANO if row.startswith("nano") else configs.EDGE
    with TemporaryDirectory() as folder:
        _apart(write_checkpoint, Path(folder), config, configs.VAE, tokenizer)
        if row == "edge-warm":
            warm_row(row, Path(folder), repeats or 3)
        elif row == "nano-auto":
            budget_row(Path(folder), memory)
        else:
            cold_row(row, Path(folder), repeats or 1)


if __name__ == "__main__":
    tyro.cli(main)
