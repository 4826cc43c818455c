"""Runs this folder's checks on pretend CUDA, which needs a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")
pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="Pretend CUDA compiles three lines of C++.")

# Each process takes seconds to start, so most files share one. Training changes torch, and the pipelines take longest.
ALL = sorted(Path(__file__).parent.glob("*_checks.py"))
GROUPS = {name: [Path(__file__).with_name(f"{name}_checks.py")] for name in ("pipeline", "training")}
GROUPS["others"] = [path for path in ALL if [path] not in GROUPS.values()]


@pytest.mark.parametrize("group", GROUPS)
def test_the_checks_pass(group):
    pytest_arguments = ["--tb=short", "-p", "no:cacheprovider", *GROUPS[group]]
    command = [sys.executable, "-m", "tests.pretend_cuda", "pytest", *pytest_arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
