"""Lines calls up in the denoising engine, so that a test does not depend on when their threads start."""

import time
from contextlib import contextmanager

from omni_pipelines.diffusion.engine import Engine


@contextmanager
def lined_up(pipe, count):
    """No step runs until the block has started `count` calls and all of them have queued their first step."""
    engine, deadline = Engine.of(pipe.transformer), time.monotonic() + 120
    with engine.paused():
        yield
        while sum(account.is_queued for account in engine.scheduler.accounts.copy().values()) < count:
            assert time.monotonic() < deadline, "A call never reached the engine."
            time.sleep(0.001)
