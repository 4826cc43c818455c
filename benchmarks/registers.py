"""Registers, spills and shared memory of each Triton kernel, read without a GPU: `python -m benchmarks.registers`."""

import re
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

import omni_kernels as kernels
from benchmarks.configs import EDGE, NANO, SUPER
from omni_kernels.attention_triton import HOPPER_TILES, SMALL_TILE, attend
from omni_kernels.quantization import FP8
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


def launches(config: Cosmos3Config, dtype: torch.dtype, capability: int) -> Iterator[Launch]:
    """Those of a layer of this shape on such a GPU, with the settings that the launchers really choose."""
    return _launches_of(_calls(config, dtype, capability))


def hybrid_launches(dtype: torch.dtype) -> Iterator[Launch]:
    """Those that only Qwen's hybrid models have, at the shape of Qwen3.6-27B."""
    return _launches_of(_hybrid_calls(dtype))


def _launches_of(calls: dict[str, Callable[[], object]]) -> Iterator[Launch]:
    for name, call in calls.items():
        with mock.patch.object(triton.JITFunction, "run", autospec=True) as run:
            call()
        for (kernel, *arguments), keywords in run.call_args_list:
            keywords = {key: value for key, value in keywords.items() if key not in ("grid", "warmup")}
            yield Launch(f"{name} ({kernel.__name__})", kernel, tuple(arguments), keywords)


def _calls(config: Cosmos3Config, dtype: torch.dtype, capability: int) -> dict[str, Callable[[], object]]:
    cpu, empty = torch.device("cpu"), partial(torch.empty, dtype=dtype)
    x, weight = empty(3, config.hidden_size), empty(config.hidden_size)
    q, k = empty(3, config.num_attention_heads, 128), empty(3, config.num_key_value_heads, 128)
    cos, pages = torch.empty(3, 64), empty(2, 32, *k.shape[1:])
    rows = kernels.AttentionRows([3], [(0, 3)], cpu)
    text_norm = None if config.is_edge else weight

    def call(op: Any, *arguments: Any) -> Callable[[], object]:
        return partial(op.triton_version, *arguments)

    def paged(queries: int, page_count: int) -> Callable[[], object]:
        row = kernels.PagedRow(0, queries, queries, [1] * page_count)
        return call(kernels.paged_attention, q[:queries], pages, pages, kernels.PagedRows([row], 32, cpu))

    frames = empty(2, 394, *pages.shape[2:])  # A world's page is a frame, here of 832x480 with four actions.
    window = kernels.PagedRows([kernels.PagedRow(0, 3, 3, [1], block=3)], 394, cpu)

    def dense_backend(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return q, torch.empty(1, q.shape[2], q.shape[1])

    feeding_products = {
        "norm": call(kernels.rms_norm, x, weight, 1e-6),
        "add and norm": call(kernels.add_rms_norm, x, x, weight, 1e-6),
        "activation": call(kernels.relu_squared, x) if config.is_edge else call(kernels.gated_silu, x, x),
        "media attention": call(kernels.attention, q, k, k, k, k, rows, False),
    }
    calls = feeding_products | {
        "rope": call(kernels.qk_norm_rope, q, k, weight, weight, cos, cos, 1e-6),
        "rope, keys alone": call(kernels.qk_norm_rope, k[:, :0], k, None, text_norm, cos, cos, 1e-6),
        "text attention": call(kernels.attention, q, k, k, k, k, rows, True),
        "paged decode": paged(1, 1),
        "paged decode, split keys": paged(1, 64),
        "paged prefill": paged(3, 1),
        "paged frames": call(kernels.paged_attention, q[:3], frames, frames, window),
        "experts": call(kernels.grouped_linear, x, empty(128, 64, config.hidden_size), torch.zeros(128).long()),
    }
    for eight_bits in (torch.int8, FP8) if capability >= 89 else (torch.int8,):
        calls |= _eight_bit_calls(config, dtype, eight_bits)
    if dtype == torch.float32:
        return calls
    tiles = HOPPER_TILES if capability == 90 else (SMALL_TILE,)
    calls["a long row's prefix"] = partial(attend, q, k, k, k, k, rows, False, backend=dense_backend, tile=tiles[-1])
    for tile in HOPPER_TILES if capability == 90 else ():
        calls[f"media attention, {tile}"] = partial(attend, q, k, k, k, k, rows, False, backend=None, tile=tile)
    if capability >= 89:
        scale = torch.ones(())
        calls["to FP8"] = call(kernels.to_fp8, x, scale)
        calls |= {f"{name} to FP8": partial(plain, scale) for name, plain in feeding_products.items()}  # type: ignore[call-arg]
    return calls


def _hybrid_calls(dtype: torch.dtype) -> dict[str, Callable[[], object]]:
    cpu, empty = torch.device("cpu"), partial(torch.empty, dtype=dtype)
    x, k, pages, cos = empty(3, 5120), empty(3, 4, 256), empty(2, 32, 4, 256), torch.empty(3, 32)
    q, gate = empty(3, 24, 2, 256).unbind(2)
    qkv, _, b, a = empty(3, 16480).split([10240, 6144, 48, 48], 1)
    decay, matrices = torch.empty(48), torch.empty(2, 48, 128, 128)
    calls: dict[str, tuple[Any, ...]] = {
        "zero-centered norm": (kernels.add_rms_norm, x, x, x[0], 1e-6, None, True),
        "partial rope": (kernels.qk_norm_rope, q, k, k[0, 0], k[0, 0], cos, cos, 1e-6, True),
        "output gate": (kernels.gated_sigmoid, gate, q),
        "output gate to int8": (kernels.gated_sigmoid, gate, q, torch.int8),
    }
    for name, length in {"decode": 1, "prefill": 3}.items():
        rows = kernels.StateRows([kernels.StateRow(length, 0, False)], cpu)
        paged = kernels.PagedRows([kernels.PagedRow(0, length, length, [1] * 64)], 32, cpu)
        calls[f"convolution, {name}"] = (kernels.causal_conv, qkv, empty(10240, 4), empty(2, 3, 10240), rows)
        calls[f"delta rule, {name}"] = (kernels.delta_rule, qkv.contiguous(), a, b, decay, decay, matrices, rows)
        calls[f"wide heads, split {name}"] = (kernels.paged_attention, q, pages, pages, paged)
        unsplit = kernels.PagedRows([kernels.PagedRow(0, length, length, [1])], 32, cpu)
        calls[f"wide heads, paged {name}"] = (kernels.paged_attention, q, pages, pages, unsplit)
    return {name: partial(op.triton_version, *rest) for name, (op, *rest) in calls.items()}


def _eight_bit_calls(config: Cosmos3Config, dtype: torch.dtype, eight_bits: torch.dtype) -> dict[str, Any]:
    x = torch.empty(32, config.hidden_size, dtype=dtype)
    inner = torch.empty(32, config.intermediate_size, dtype=dtype)
    quantized, scales = x.to(eight_bits), torch.empty(32)
    activation = (kernels.relu_squared, inner) if config.is_edge else (kernels.gated_silu, inner, inner)
    calls: dict[str, tuple[Any, ...]] = {
        "rows to": (kernels.quantize_rows, x, eight_bits),
        "add and norm to": (kernels.add_rms_norm, x, x, x[0], 1e-6, eight_bits),
        "activation to": (*activation, eight_bits),
    }
    for rows in (1, 32):
        weight = (quantized, scales, None, dtype)
        calls[f"{rows} rows by weights in"] = (kernels.scaled_linear, x[:rows], None, *weight)
        calls[f"{rows} rows and weights in"] = (kernels.scaled_linear, quantized[:rows], scales, *weight)
    return {f"{name} {eight_bits}": partial(op.triton_version, *rest) for name, (op, *rest) in calls.items()}


def usage(launch: Launch, capability: int) -> Usage:
    names, keywords = launch.kernel.arg_names, dict(launch.keywords)
    options = {name: keywords.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in keywords}
    given = dict(zip(names, launch.arguments, strict=False))
    constants = keywords | {name: None for name, value in given.items() if value is None}
    signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in names}
    aligned = {(n,): [["tt.divisibility", 16]] for n, value in enumerate(launch.arguments) if _is_aligned(value)}
    source = ASTSource(launch.kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    with TemporaryDirectory() as folder:
        (binary := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", report)[0])
    return Usage(registers, stack, compiled.metadata.shared)


def _is_aligned(argument: object) -> bool:
    """Triton specializes a kernel for pointers and integers that are multiples of 16."""
    return torch.is_tensor(argument) or (isinstance(argument, int) and argument % 16 == 0)


def _report(name: str, used: Usage) -> None:
    print(f"{name}: {used.registers} / {used.spilled} / {used.shared // 1024}", flush=True)


def main() -> None:
    print("The most over Nano, Super and Edge: registers / bytes spilled / KiB shared")
    for dtype, target in product((torch.bfloat16, torch.float32), TARGETS):
        by_shape = [launches(Cosmos3Config(**shape), dtype, target) for shape in SHAPES.values()]
        for same in zip(*by_shape, strict=True):
            most = Usage(*map(max, *(usage(launch, target) for launch in same)))
            _report(f"{dtype}, sm_{target}, {same[0].name}", most)
        for launch in hybrid_launches(dtype):
            _report(f"{dtype}, sm_{target}, Qwen3.6, {launch.name}", usage(launch, target))


if __name__ == "__main__":
    main()
