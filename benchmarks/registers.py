"""Registers, spills and shared memory of each Triton kernel, read without a GPU: `python -m benchmarks.registers`."""

import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import omni_kernels as kernels
from benchmarks.configs import EDGE, NANO, SUPER
from omni_models.cosmos3.config import Cosmos3Config

SHAPES = {"nano": NANO, "super": SUPER, "edge": EDGE}
TARGETS = (80, 90, 100)


class Launch(NamedTuple):
    name: str
    kernel: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled: int  # bytes of a thread
    shared: int  # bytes of a block


def launches(config: Cosmos3Config, dtype: torch.dtype) -> Iterator[Launch]:
    """Those of a layer of this shape, with the settings that the launchers really choose."""
    x, weight = torch.empty(3, config.hidden_size, dtype=dtype), torch.empty(config.hidden_size, dtype=dtype)
    q, k = (torch.empty(3, n, 128, dtype=dtype) for n in (config.num_attention_heads, config.num_key_value_heads))
    cos, pages, cpu = torch.empty(3, 64), torch.empty(2, 32, *k.shape[1:], dtype=dtype), torch.device("cpu")
    rows = kernels.AttentionRows([3], [(0, 3)], cpu)
    one, three = (kernels.PagedRows([kernels.PagedRow(0, count, count, [1])], 32, cpu) for count in (1, 3))
    text_norm = None if config.is_edge else weight
    calls: dict[str, tuple[Any, ...]] = {
        "norm": (kernels.rms_norm, x, weight, 1e-6),
        "add and norm": (kernels.add_rms_norm, x, x, weight, 1e-6),
        "rope": (kernels.qk_norm_rope, q, k, weight, weight, cos, cos, 1e-6),
        "rope, keys alone": (kernels.qk_norm_rope, k[:, :0], k, None, text_norm, cos, cos, 1e-6),
        "activation": (kernels.relu_squared, x) if config.is_edge else (kernels.gated_silu, x, x),
        "media attention": (kernels.attention, q, k, k, k, k, rows, False),
        "text attention": (kernels.attention, q, k, k, k, k, rows, True),
        "paged decode": (kernels.paged_attention, q[:1], pages, pages, one),
        "paged prefill": (kernels.paged_attention, q, pages, pages, three),
    }
    for name, (op, *arguments) in calls.items():
        with mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
            op.triton_version(*arguments)
        (kernel, *given), keywords = run.call_args
        yield Launch(
            name, kernel, tuple(given), {key: x for key, x in keywords.items() if key not in ("grid", "warmup")}
        )


def usage(launch: Launch, capability: int) -> Usage:
    names, keywords = launch.kernel.arg_names, dict(launch.keywords)
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    given = dict(zip(names, launch.arguments, strict=False))
    constants = keywords | {name: None for name, value in given.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, value in enumerate(launch.arguments) if torch.is_tensor(value)}
    source = ASTSource(launch.kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
    return Usage(registers, stack, compiled.metadata.shared)


def main() -> None:
    print("The most over Nano, Super and Edge: registers / bytes spilled / KiB shared")
    for dtype in (torch.bfloat16, torch.float32):
        for same in zip(*(launches(Cosmos3Config(**shape), dtype) for shape in SHAPES.values()), strict=True):
            most = [Usage(*map(max, *(usage(launch, target) for launch in same))) for target in TARGETS]
            cells = (
                f"sm_{n} {u.registers} / {u.spilled} / {u.shared // 1024}" for n, u in zip(TARGETS, most, strict=True)
            )
            print(f"{dtype}, {same[0].name}:", ", ".join(cells), flush=True)


if __name__ == "__main__":
    main()
