import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import omni_kernels as kernels
from benchmarks.configs import EDGE, NANO, SUPER
from omni_models.cosmos3.config import Cosmos3Config

triton = pytest.importorskip("triton", reason="Triton runs on Linux only")


def test_in_the_interpreter():
    """In its own process, because Triton reads this variable when it is imported."""
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("triton_checks.py")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def launches(config, dtype, monkeypatch):
    """Every launch that a layer of this shape makes, with the settings that our launchers really choose."""
    recorded = []
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda kernel, *args, grid, warmup, **kw: recorded.append((kernel, args, kw))
    )
    x, weight = torch.empty(3, config.hidden_size, dtype=dtype), torch.empty(config.hidden_size, dtype=dtype)
    q, k = (
        torch.empty(3, heads, 128, dtype=dtype) for heads in (config.num_attention_heads, config.num_key_value_heads)
    )
    cos, rows = torch.empty(3, 64), kernels.AttentionRows([3], [(0, 3)], "cpu")
    kernels.rms_norm.triton_version(x, weight, 1e-6)
    kernels.add_rms_norm.triton_version(x, x, weight, 1e-6)
    kernels.qk_norm_rope.triton_version(q, k, *[None if config.is_edge else weight] * 2, cos, cos, 1e-6)
    kernels.qk_norm_rope.triton_version(k[:, :0], k, None, weight, cos, cos, 1e-6)
    kernels.relu_squared.triton_version(x) if config.is_edge else kernels.gated_silu.triton_version(x, x)
    kernels.attention.triton_version(q, k, k, k, k, rows, False)
    kernels.attention.triton_version(q, k, k, None, None, rows, True)
    pages = torch.empty(2, 32, *k.shape[1:], dtype=dtype)
    for count in (1, 3):
        paged = kernels.PagedRows([kernels.PagedRow(0, count, count, [1])], 32, "cpu")
        kernels.paged_attention.triton_version(q[:count], pages, pages, paged)
    monkeypatch.undo()
    return recorded


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(NANO, torch.bfloat16), (SUPER, torch.float16), (EDGE, torch.float32)],
    ids=["nano", "super", "edge"],
)
def test_compiles_for_a_gpu(shape, dtype, capability, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import mangle_type

    recorded = launches(Cosmos3Config(**shape), dtype, monkeypatch)
    assert len(recorded) == 9
    for kernel, args, keywords in recorded:
        options = {name: keywords.pop(name) for name in ("num_warps", "num_stages") if name in keywords}
        given = dict(zip(kernel.arg_names, args, strict=False))
        constants = keywords | {name: None for name, value in given.items() if value is None}
        signature = {name: "constexpr" if name in constants else mangle_type(given[name]) for name in kernel.arg_names}
        aligned = {(index,): [["tt.divisibility", 16]] for index, value in enumerate(args) if torch.is_tensor(value)}
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= (99 if capability == 80 else 227) * 1024  # sm_86 and sm_89 have 99 KiB
