import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.configs import EDGE, NANO, SUPER
from omni_models.cosmos3.config import Cosmos3Config

triton = pytest.importorskip("triton", reason="Triton runs on Linux only")


def test_in_the_interpreter():
    """In its own process, because Triton reads this variable when it is imported."""
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("triton_checks.py")]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(
    ("shape", "dtype", "capability"),
    [(NANO, torch.bfloat16, 80), (SUPER, torch.float16, 90), (EDGE, torch.bfloat16, 100), (EDGE, torch.float32, 90)],
    ids=["nano-80", "super-90", "edge-100", "edge-float32"],
)
def test_compiles_for_a_gpu_without_spilling(shape, dtype, capability):
    """`python -m benchmarks.registers` has every combination."""
    from benchmarks.registers import launches, usage

    used = {launch.name: usage(launch, capability) for launch in launches(Cosmos3Config(**shape), dtype)}
    assert len(used) == 9 and not {name: one for name, one in used.items() if one.spilled}
    assert max(one.shared for one in used.values()) <= 99 * 1024  # all that sm_86, sm_89 and sm_120 have
