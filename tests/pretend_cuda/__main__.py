"""Runs a module on pretend CUDA: `python -m tests.pretend_cuda pytest tests/gpu/kernel_checks.py`."""

import runpy
import sys

from tests.pretend_cuda import install

install()
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
