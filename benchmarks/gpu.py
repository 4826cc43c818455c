"""Every GPU check and timing in one command. It goes on after a failure, and exits with 1 if there was one.

Arguments are passed to the benchmark rows, for instance `--tokenizer FOLDER` on a machine with no network.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import omni_kernels as kernels
from omni_models.checkpoint import WeightFiles, write_weights
from omni_pipelines.comparison import timed

STAGES = [
    ["omni_pipelines.cli", "info"],
    ["pytest", "tests/kernels/triton_checks.py"],
    ["omni_pipelines.cli", "check", "mini", "--height", "128", "--width", "128"],
    ["omni_pipelines.cli", "check", "mini", "--height", "128", "--width", "128", "--dtype", "bfloat16"],
]
ROWS = ["gpu-256p", "gpu-480p", "gpu-720p", "gpu-video", "gpu-256p-compiled", "gpu-480p-compiled"]


def time_kernels() -> None:
    """At Nano's shapes, with two rows over 1,550 text tokens. Attention's lines show where DENSE_MIN_TOKENS belongs."""
    from triton.testing import do_bench

    from omni_kernels.attention_triton import ragged_attention

    random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    for length in (60, 390, 920, 2880):
        tokens, rows = 2 * length, kernels.AttentionRows([length] * 2, [(0, 1550)] * 2, torch.device("cuda"))
        x, inner, q, k = (random(tokens, *shape) for shape in [(4096,), (12288,), (32, 128), (8, 128)])
        text, cos = random(1550, 8, 128), random(tokens, 64).float()
        calls: list[tuple] = [
            (kernels.rms_norm, x, x[0], 1e-6),
            (kernels.add_rms_norm, x, x, x[0], 1e-6),
            (kernels.qk_norm_rope, q, k, k[0, 0], k[0, 0], cos, cos, 1e-6),
            (kernels.gated_silu, inner, inner),
            (kernels.relu_squared, inner),
            (kernels.attention, q, k, k, text, text, rows, False),
        ]
        for op, *arguments in calls:
            versions = (ragged_attention if op is kernels.attention else op.triton_version, op.torch_version)
            triton_ms, torch_ms = (do_bench(partial(version, *arguments)) for version in versions)
            print(f"{op.name}, 2 x {length} tokens: Triton {1e3 * triton_ms:.0f} us, torch {1e3 * torch_ms:.0f} us")


def time_loading() -> None:
    """Some machines are many times slower at copying from mapped memory, which is where our weights start."""
    with TemporaryDirectory() as folder:
        write_weights(Path(folder), {"weight": torch.ones(2**29)}, "5GB")
        files = WeightFiles(Path(folder))
        _, mapped = timed(lambda: files.read(["weight"])["weight"].cuda()[:1])
        _, read = timed(lambda: files.read(["weight"])["weight"].clone().cuda()[:1])
    print(f"2 GiB to the GPU: {mapped:.2f} s from the mapped file, {read:.2f} s through a copy in memory")


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("These checks need an NVIDIA GPU and a CUDA build of torch.")
    stages = [*STAGES, ["benchmarks", *ROWS, *sys.argv[1:]]]
    failed = [stage for stage in stages if subprocess.run([sys.executable, "-m", *stage], check=False).returncode]
    for stage in failed:
        print("FAILED: python -m", *stage)
    time_kernels()
    time_loading()
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
