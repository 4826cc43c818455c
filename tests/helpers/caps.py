"""The system's own limits on this process, so that memory and disk really run out."""

import resource
from contextlib import contextmanager

import psutil
import pytest

on_linux = pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts mappings against RLIMIT_DATA")


@contextmanager
def _capped(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def files_capped(size):
    return _capped(resource.RLIMIT_FSIZE, size)


def memory_capped(more=2**28):
    return _capped(resource.RLIMIT_DATA, psutil.Process().memory_info().data + more)
