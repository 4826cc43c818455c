"""The native CPU kernels and torch's, as shares of what the cores can do: `python -m benchmarks.kernels`."""

import ctypes
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import torch
import tyro
from torch import Tensor

import omni_kernels as kernels
from benchmarks.configs import NANO, QUARTER
from omni_kernels.cpu import build, library
from omni_kernels.cpu.interface import DTYPES
from omni_kernels.dispatch import Op
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.runtime.memory import keep_freed_memory

_PEAK_ROUNDS = 10**6
_UNCACHED_BYTES = 2**29  # of weights, so that they come from memory, as a model's do
_TIMED_FLOPS = 2 * 10**10


class Limits:
    """benchmarks/limits.cpp, built for the variant that is in use."""

    def __init__(self, variant: str) -> None:
        with TemporaryDirectory() as folder:
            path, source = Path(folder, "limits.so"), Path(__file__).with_name("limits.cpp")
            build.compile_library(variant, path, ["-O2", *build.instruction_flags(variant)], [source])
            self.functions = ctypes.CDLL(str(path))
        self.functions.multiply_add.restype = ctypes.c_int64

    def operations_per_second(self, dtype: torch.dtype) -> float:
        operands = (torch.randn(128) * 9).to(dtype)
        arguments = ctypes.c_int64(DTYPES[dtype]), ctypes.c_int64(_PEAK_ROUNDS), ctypes.c_void_p(operands.data_ptr())
        started = time.perf_counter()
        return self.functions.multiply_add(*arguments, torch.get_num_threads()) / (time.perf_counter() - started)

    def bytes_per_second(self, memory: Tensor) -> float:
        arguments = ctypes.c_void_p(memory.data_ptr()), ctypes.c_int64(memory.nbytes), torch.get_num_threads()
        return memory.nbytes / _seconds(partial(self.functions.read_memory, *arguments))


class Work(NamedTuple):
    name: str
    calls: list[tuple[Any, ...]]  # each an op and its arguments
    amount: float  # operations or bytes
    limit: Callable[[], float]  # of that amount in a second


def _seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def _attention(limits: Limits, dtype: torch.dtype) -> Iterator[Work]:
    config = Cosmos3Config(**QUARTER)
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    for tokens, prefix in [(390, 1550), (2880, 30)]:
        q = torch.randn(tokens, heads, head_dim).to(dtype)
        k, v = torch.randn(2, prefix + tokens, kv_heads, head_dim).to(dtype)
        rows = kernels.AttentionRows([tokens], [(0, prefix)], q.device)
        call = (kernels.attention, q, k[prefix:], v[prefix:], k, v, rows, False)
        flops = 4 * q.numel() * len(k)
        count = -(-_TIMED_FLOPS // flops)
        name = f"attention, {tokens:,} queries on {len(k):,} keys"
        yield Work(name, [call] * count, flops * count, partial(limits.operations_per_second, dtype))


def _layer_matmuls(limits: Limits, dtype: torch.dtype) -> Iterator[Work]:
    """All the matmuls of one layer."""
    for model, config in {"quarter": Cosmos3Config(**QUARTER), "Nano": Cosmos3Config(**NANO)}.items():
        width, inner = config.hidden_size, config.intermediate_size
        q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
        shapes = [(q, width), (kv, width), (kv, width), (width, q), (2 * inner, width), (width, inner)]
        size = sum(outputs * inputs for outputs, inputs in shapes)
        weights = [(torch.randn(shape) * 9).to(dtype) for shape in shapes]
        layers = [[weight.clone() for weight in weights] for _ in range(4 if model == "quarter" else 1)]
        for tokens in (128, 780, 5760):
            inputs = {inputs: torch.randn(tokens, inputs).to(_activation_dtype(dtype)) for _, inputs in shapes}
            calls = [
                call
                for layer in layers
                for weight in layer
                for call in _matmul_calls(inputs[weight.shape[1]], weight, is_gated=len(weight) == 2 * inner)
            ]
            name = f"matmuls of {model}, {tokens:,} rows"
            yield Work(name, calls, 2 * tokens * size * len(layers), partial(limits.operations_per_second, dtype))


def _matmul_calls(x: Tensor, weight: Tensor, *, is_gated: bool) -> list[tuple[Any, ...]]:
    """A decoder layer runs its MLP on 1,024 rows at a time."""
    weights = weight.chunk(2) if is_gated else (weight,)
    parts = x.tensor_split(-(-len(x) // 1024) if is_gated else 1)
    if weight.dtype != torch.int8:
        return [(kernels.gated_linear if is_gated else kernels.linear, part, *weights) for part in parts]
    scales = torch.full((len(weights[0]),), 0.01)
    if is_gated:
        return [(kernels.int8_gated_linear, part, weights[0], scales, weights[1], scales, True) for part in parts]
    return [(kernels.int8_linear, x, weight, scales, None, True)]


def _one_row(limits: Limits, dtype: torch.dtype) -> Iterator[Work]:
    for outputs, inputs in [(3072, 576), (24576, 4096)]:  # the gate and up weights of SmolLM2 and of Nano
        weight = (torch.randn(outputs, inputs) * 9).to(dtype)
        weights = weight.repeat(-(-_UNCACHED_BYTES // weight.nbytes), 1, 1)
        x = torch.randn(1, inputs).to(_activation_dtype(dtype))
        calls = [call for one in weights for call in _matmul_calls(x, one, is_gated=True)]
        name = f"one row, {inputs:,} to 2 × {outputs // 2:,}, of a plain read"
        yield Work(name, calls, weights.nbytes, partial(limits.bytes_per_second, weights))


def _activation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.int8 else dtype


def _shares(work: Work, repeats: int, *, native: bool) -> str:
    def run() -> None:
        for op, *arguments in work.calls:
            op(*arguments)

    ops: tuple[Op, ...] = kernels.NATIVE_OPS
    for op in ops:
        op.uses_native = native
    run()
    samples = [(work.limit(), work.amount / _seconds(run)) for _ in range(repeats)]
    shares = [rate / limit for limit, rate in samples]
    rate = statistics.median(rate for _, rate in samples)
    return f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}), {rate / 1e9:.0f} G/s"


@torch.inference_mode()
def main(
    dtype: Literal["bfloat16", "float32", "int8"] = "bfloat16",
    repeats: int = 7,
    variant: str | None = None,
    with_torch: bool = False,
) -> None:
    """The limit is measured before each timed run. Use an otherwise idle machine.

    Args:
        dtype: Of the weights. With int8, bfloat16 activations are quantized within the time.
        repeats: Timed runs of each row.
        variant: Another build than this CPU's best, such as avx2.
        with_torch: Also time the torch versions.
    """
    runnable = library.runnable_variants(torch.cpu.get_capabilities())
    if library.LIBRARY.functions is None or variant not in (None, *runnable):
        sys.exit(f"The native kernels in use: {library.LIBRARY.description}. This CPU runs: {', '.join(runnable)}.")
    variant = variant or runnable[0]
    library.LIBRARY = library.Library(library.open_functions(build.library_path(variant)), variant)
    keep_freed_memory()
    print(f"{variant} on {torch.get_num_threads()} threads of {torch.cpu.get_capabilities()['cpu_name']}, {dtype}")
    limits = Limits(variant)
    for rows in [_layer_matmuls, _one_row] if dtype == "int8" else [_attention, _layer_matmuls, _one_row]:
        for work in rows(limits, getattr(torch, dtype)):
            theirs = f"; torch {_shares(work, min(repeats, 3), native=False)}" if with_torch else ""
            print(f"{work.name}: {_shares(work, repeats, native=True)}{theirs}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
