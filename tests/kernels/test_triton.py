"""The Triton kernels compile for real GPUs. tests/gpu checks their results."""

from importlib.metadata import version

import pytest
import torch
from packaging.version import Version

from benchmarks.configs import EDGE, NANO, SUPER
from omni_models.cosmos3.config import Cosmos3Config

triton = pytest.importorskip("triton", reason="Triton runs on Linux only")


@pytest.mark.parametrize(
    ("shape", "dtype", "capability"),
    [(NANO, torch.bfloat16, 80), (SUPER, torch.float16, 90), (EDGE, torch.bfloat16, 100), (EDGE, torch.float32, 90)],
    ids=["nano-80", "super-90", "edge-100", "edge-float32"],
)
def test_compiles_for_a_gpu_without_spilling(shape, dtype, capability):
    """`python -m benchmarks.registers` has every combination."""
    from benchmarks.registers import launches, usage

    used = {one.name: usage(one, capability) for one in launches(Cosmos3Config(**shape), dtype, capability)}
    assert len(used) >= 11
    assert_fit(used, capability)


@pytest.mark.parametrize(
    ("dtype", "capability"), [(torch.bfloat16, 80), (torch.float16, 90), (torch.bfloat16, 100), (torch.float32, 90)]
)
def test_the_kernels_of_hybrid_models_compile_without_spilling(dtype, capability):
    from benchmarks.registers import hybrid_launches, usage

    used = {one.name: usage(one, capability) for one in hybrid_launches(dtype)}
    assert len(used) >= 15
    assert_fit(used, capability)


def assert_fit(used, capability):
    # The tiles are chosen for the newest compiler. Older ones spill a few bytes in paged attention.
    allowed = 0 if Version(version("triton")) >= Version("3.9") else 16
    assert not {name: one for name, one in used.items() if one.spilled > allowed}
    shared_kib = 227 if capability == 90 else 99  # sm_86, sm_89 and sm_120 run sm_80's tiles with only 99.
    assert max(one.shared for one in used.values()) <= shared_kib * 1024
