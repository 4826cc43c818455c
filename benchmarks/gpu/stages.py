"""One stage, in this process: `python -m benchmarks.gpu.stages SIZE STAGE CHECKPOINT LOG`. The runner starts it."""

import json
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu import checks, kernels, long_video, nano, quantized, small_cards, step_plan
from benchmarks.gpu.sizes import SIZES, Finding, Findings, Size

STAGES: dict[str, Callable[[Size], Findings]] = {
    "machine": checks.machine,
    "kernel-checks": lambda _: checks.tests("kernel_checks.py"),
    "kernel-timings": kernels.timings,
    "mini": checks.mini,
    "images": partial(nano.rows, nano.IMAGES),
    "pipeline-checks": lambda _: checks.tests(
        "launch_checks.py",
        "pipeline_checks.py",
        "guidance_checks.py",
        "world_checks.py",
        "memory_checks.py",
        "comfyui_checks.py",
    ),
    "text-checks": lambda _: checks.tests("text_checks.py", "judge_checks.py"),
    "training-checks": lambda _: checks.tests("training_checks.py"),
    "clips": partial(nano.rows, nano.CLIPS),
    "eight-bit": quantized.rows,
    "long-video": long_video.estimates,
    "text": nano.text,
    "compile": partial(nano.rows, nano.COMPILED),
    "loading": nano.loading,
    "small-cards": small_cards.rows,
}


def main(size: str, stage: str, checkpoint: str, log: str) -> None:
    def note(finding: Finding) -> None:
        print(finding["name"], *(f"{key}: {value}" for key, value in finding.items() if key != "name"), sep=" | ")
        with Path(log).open("a") as file:
            print(json.dumps(finding), file=file)

    # A kernel or graph that gives way to a slower route would pass every comparison, and spoil the timings.
    warnings.filterwarnings("error", "The Triton|A CUDA graph|`cuda_graphs`|The decode would not fit")
    try:
        if not torch.cuda.is_available():
            raise RuntimeError("torch finds no NVIDIA GPU. `make gpu-dry` runs without one.")
        note({"name": "card", "model": torch.cuda.get_device_properties().name})
        stages = STAGES | {"step-plan": partial(step_plan.fit, checkpoint)}
        for finding in stages[stage](SIZES[size]):
            note(finding)
    except Exception:
        note({"name": stage, "error": traceback.format_exc()})


if __name__ == "__main__":
    main(*sys.argv[1:])
