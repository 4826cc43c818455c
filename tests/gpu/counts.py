"""What pretend CUDA counts."""

from collections import Counter
from contextlib import contextmanager

from tests.pretend_cuda.streams import LOG


@contextmanager
def logged(kind="launches"):
    """The launches or the waits of a block, filled in when it ends. On a real GPU it stays empty."""
    counts, before = Counter(), getattr(LOG, kind).copy()
    yield counts
    counts.update(getattr(LOG, kind) - before)
