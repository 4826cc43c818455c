"""Checks that need CUDA. `make gpu` runs them on a GPU, and test_on_pretend_cuda.py runs them without one."""

import os

import pytest

IS_PRETEND = os.environ.get("TRITON_INTERPRET") == "1"
pretend_only = pytest.mark.skipif(not IS_PRETEND, reason="Only pretend CUDA can show this.")
