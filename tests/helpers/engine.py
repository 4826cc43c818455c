"""Lines calls up in the denoising engine, so that a test does not depend on when their threads start."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.image_decoder import ImageDecoder


@contextmanager
def lined_up(pipe, count):
    """No step runs until the block has started `count` calls and all of them have queued their first step."""
    engine, deadline = Engine.of(pipe.transformer), time.monotonic() + 120
    with engine.paused():
        yield
        while sum(account.is_queued for account in engine.scheduler.accounts.copy().values()) < count:
            assert time.monotonic() < deadline, "A call never reached the engine."
            time.sleep(0.001)


def decoded_at_once(vae, all_latents, contexts=None):
    decoder = ImageDecoder()

    def decode(latents, context):
        with context():
            return decoder(vae, latents)

    contexts = contexts or [nullcontext] * len(all_latents)
    with ThreadPoolExecutor(len(all_latents)) as pool, decoder._lock.paused():
        futures = [pool.submit(decode, *pair) for pair in zip(all_latents, contexts, strict=True)]
        while len(decoder._waiting) < len(futures):
            time.sleep(0.001)
    assert not decoder._waiting
    return [future.exception() or future.result() for future in futures]
