"""Microseconds of each kernel and of each route of attention. The tiles and thresholds are to be set from these."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import omni_kernels as kernels
from benchmarks.gpu.sizes import Finding, Findings, Size
from omni_kernels.attention_triton import attend, suitable_tiles
from omni_kernels.dense import dense_backends
from omni_kernels.quantization import FP8
from omni_models.cosmos3.config import Cosmos3Config
from omni_models.runtime.graphs import CudaGraphs

CUDA = torch.device("cuda")
_PAGE_SIZE = 32
_TIMED_SECONDS, _MOST_CALLS = 0.02, 100
_random = partial(torch.randn, device=CUDA, dtype=torch.bfloat16)


@torch.inference_mode()
def timings(size: Size) -> Findings:
    config = Cosmos3Config(**size.transformer)
    for length in size.row_lengths:
        yield from _elementwise(config, 2 * length)
        yield _matmuls(config, 2 * length)
        yield _attention(config, length, *size.text_lengths)
    for context in size.contexts:
        yield _decode_attention(config, context)


def _elementwise(config: Cosmos3Config, tokens: int) -> Findings:
    x, inner = _random(tokens, config.hidden_size), _random(tokens, config.intermediate_size)
    q, k, _ = _qkv(config, tokens)
    cos = _random(tokens, config.head_dim // 2).float()
    calls: list[tuple] = [
        (kernels.rms_norm, x, x[0], 1e-6),
        (kernels.add_rms_norm, x, x.clone(), x[0], 1e-6),
        (kernels.qk_norm_rope, q, k, k[0, 0], k[0, 0], cos, cos, 1e-6),
        (kernels.gated_silu, inner, inner.clone()),
        (kernels.relu_squared, inner),
    ]
    for op, *arguments in calls:
        versions = {"Triton": partial(op.triton_version, *arguments), "torch": partial(op.torch_version, *arguments)}
        if op is not kernels.qk_norm_rope:
            versions["Triton, to int8"] = partial(op.triton_version, *arguments, torch.int8)
        yield _timed(f"{op.name}, {tokens} tokens", versions)
    quantize = partial(kernels.quantize_rows.triton_version, x, torch.int8)
    yield _timed(f"quantize_rows, {tokens} tokens", {"Triton, to int8": quantize})


def _matmuls(config: Cosmos3Config, tokens: int) -> Finding:
    x, weight = _random(tokens, config.hidden_size), _random(2 * config.intermediate_size, config.hidden_size)
    routes = {"bfloat16": partial(kernels.linear, x, weight)}
    formats = {"int8": torch.int8, "FP8": FP8} if kernels.has_fp8_matmul(CUDA) else {"int8": torch.int8}
    for name, dtype in formats.items():
        values, scales = kernels.quantize_rows(x, dtype)
        rest = (*kernels.quantize_rows(weight, dtype), None, x.dtype)
        routes[name] = partial(kernels.scaled_linear.triton_version, values, scales, *rest)
        routes[f"{name} by torch"] = partial(kernels.scaled_linear.torch_version, values, scales, *rest)
        routes[f"{name} weights alone"] = partial(kernels.scaled_linear.triton_version, x, None, *rest)
    if "FP8" in formats:
        scale = torch.ones((), device=CUDA)
        routes["FP8, static"] = partial(kernels.fp8_linear, x.to(FP8), weight.to(FP8), scale, scale, x.dtype)
    return _timed(f"gate and up matmul, {tokens} tokens", routes)


def _attention(config: Cosmos3Config, length: int, prompt: int, negative: int) -> Finding:
    """One guided sample. DENSE_MIN_TOKENS belongs at the length from which a dense backend beats the kernel alone."""
    q, k, v = _qkv(config, 2 * length)
    text_k, text_v = _random(2, prompt + negative, *k.shape[1:])
    rows = kernels.AttentionRows([length] * 2, [(0, prompt), (prompt, negative)], CUDA)
    arguments = (q.contiguous(), k.contiguous(), v, text_k, text_v, rows, False)
    routes = {"torch": partial(kernels.attention.torch_version, *arguments)}
    for name, backend in {"Triton alone": None, **dense_backends(q[None], k[None], v[None], False)}.items():
        for tile in suitable_tiles(q):
            routes[f"{name}, {tile.queries}x{tile.keys}"] = partial(attend, *arguments, backend=backend, tile=tile)
    return _timed(f"attention, 2 rows of {length} tokens", routes)


def _decode_attention(config: Cosmos3Config, context: int) -> Finding:
    q, k, _ = _qkv(config, 1)
    page_count = -(-context // _PAGE_SIZE)
    k_pages, v_pages = _random(2, page_count, _PAGE_SIZE, *k.shape[1:])
    rows = kernels.PagedRows([kernels.PagedRow(context - 1, 1, context, list(range(page_count)))], _PAGE_SIZE, CUDA)
    call = partial(kernels.paged_attention.triton_version, q.contiguous(), k_pages, v_pages, rows)
    return _timed(f"decode attention, {context} keys", {f"{rows.key_splits} splits": call})


def _qkv(config: Cosmos3Config, tokens: int) -> list[torch.Tensor]:
    """Views into one tensor, as the fused product gives them."""
    heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
    return _random(tokens, sum(heads), config.head_dim).split(heads, 1)


def _timed(name: str, routes: dict[str, Any]) -> Finding:
    """A route that fails is named, and the others are still timed."""
    microseconds, errors = {}, {}
    for route, call in routes.items():
        try:
            microseconds[route] = round(1e6 * _seconds_per_call(call), 1)
        except Exception as error:
            errors[route] = repr(error)
    return {"name": name, "microseconds": microseconds} | ({"error": errors} if errors else {})


def _seconds_per_call(call: Callable[[], Any]) -> float:
    """Replayed from a graph, since the host takes longer to launch a short kernel than the GPU takes to run it."""
    call()  # This compiles.
    count = max(1, min(_MOST_CALLS, int(_TIMED_SECONDS / _seconds(call))))

    def repeated() -> Any:
        for _ in range(count - 1):
            call()
        return call()

    replay, _ = CudaGraphs().record(repeated, CUDA)
    return min(_seconds(replay) for _ in range(3)) / count


def _seconds(call: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - started
