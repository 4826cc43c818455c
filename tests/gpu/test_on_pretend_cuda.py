"""Runs this folder's checks on pretend CUDA, which needs a process of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")
pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="Pretend CUDA compiles three lines of C++.")


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*_checks.py")), ids=lambda path: path.stem)
def test_the_checks_pass(path):
    command = [sys.executable, "-m", "tests.pretend_cuda", "pytest", "--tb=short", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
