"""The one denoising loop. Each step batches the requests of separate calls into one forward pass.

The engine has no thread. A step is driven by the caller of one of its requests, and so runs under the autocast state
and on the CUDA stream that all of them share. The other callers sleep until their request ends or has a callback due.
"""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import repeat
from weakref import WeakKeyDictionary, WeakValueDictionary

from diffusers import AutoencoderKLWan
from torch import Tensor

from omni_models.cosmos3.transformer import Cosmos3VFMTransformer
from omni_models.runtime.rollback import deferred_interrupts
from omni_models.runtime.step_lock import StepLock
from omni_models.vae.wan import decode_images
from omni_pipelines.diffusion.distributed import call_back_together, require_same_request
from omni_pipelines.diffusion.forward import forward
from omni_pipelines.diffusion.guidance import Velocities
from omni_pipelines.diffusion.image_decoder import ImageDecoder
from omni_pipelines.diffusion.scheduler import Scheduler
from omni_pipelines.diffusion.segment_state import solve_together
from omni_pipelines.diffusion.state import DenoiseState
from omni_pipelines.kv.frame_store import FrameStore

_ENGINES: WeakKeyDictionary[Cosmos3VFMTransformer, "Engine"] = WeakKeyDictionary()


class Engine:
    def __init__(self) -> None:
        self.scheduler: Scheduler[DenoiseState] = Scheduler()
        self.frame_stores: WeakValueDictionary[Hashable, FrameStore] = WeakValueDictionary()  # Worlds keep them alive.
        self._lock = StepLock()
        self._image_decoder = ImageDecoder()

    @classmethod
    def of(cls, transformer: Cosmos3VFMTransformer) -> "Engine":
        """A transformer has one engine, whichever pipelines use it."""
        return _ENGINES.setdefault(transformer, cls())

    def denoise(self, *states: DenoiseState) -> None:
        """Returns when one caller's requests are done. Callbacks run here, on its thread, while other calls go on."""
        for state in states:
            if state.model.ranks is not None:
                require_same_request(state.model.ranks, state)
        withdrawals = map(self.scheduler.accounts.pop, states, repeat(None))
        try:
            for state in states:
                self.add(state)
            # With a callback this loops once for each step. Without one, the first wait covers all steps.
            while running := [state for state in states if not state.done]:
                for state in running:
                    state.prepare_step()
                self._queue(*running)
                self._wait_or_drive(running)
                for state in running:
                    if state.model.ranks is None:
                        state.call_back()
                    else:
                        call_back_together(state.model.ranks, state)
        finally:
            list(withdrawals)  # This runs wholly in C, so a second Ctrl-C cannot leave a request behind.
            self._lock.wake_waiters()

    def add(self, state: DenoiseState) -> None:
        with self._lock.mutex:
            self.scheduler.add(state)

    def step(self, *drivers: DenoiseState) -> None:
        """Schedules a batch, runs one forward pass and advances every request in it."""
        with self._lock.mutex:
            batch = self.scheduler.schedule()
        if set(drivers).isdisjoint(batch):  # A newcomer has changed the batch since this thread woke.
            return
        if cancelled := [state for state in batch if state.notice_cancel()]:
            with self._lock.mutex:
                self.scheduler.unqueue(cancelled)
            return
        batch.sort(key=lambda state: state.tokens)  # Equal shapes are embedded together, and find their CUDA graph.

        try:
            # The forward pass can be repeated, so an error or Ctrl-C in it costs the other requests nothing.
            velocities = forward(batch)
        except Exception:
            with self._lock.mutex:
                if not self.scheduler.retry_alone(batch):
                    raise
        else:
            with deferred_interrupts():
                self._advance(batch, velocities)

    def decode_images(self, vae: AutoencoderKLWan, latents: Tensor, *, tiled: bool = False) -> Tensor:
        if self.scheduler.max_tokens and not tiled:
            return self._image_decoder(vae, latents)
        return decode_images(vae, latents, tiled=tiled)

    def paused(self) -> AbstractContextManager[None]:
        """No forward pass runs during the block."""
        return self._lock.paused()

    def require_outside_step(self) -> None:
        self._lock.require_outside_step()

    def _queue(self, *states: DenoiseState) -> None:
        with self._lock.mutex:
            for state in states:
                self.scheduler.queue(state, state.tokens, state.batch_key)

    def _wait_or_drive(self, states: Sequence[DenoiseState]) -> None:
        accounts = [self.scheduler.accounts[state] for state in states]
        self._lock.wait_or_drive(
            partial(self.step, *states),
            until=lambda: not any(account.is_queued for account in accounts),
            may_drive=lambda: not set(states).isdisjoint(self.scheduler.schedule()),
        )
        try:
            for state in states:
                if state.error is not None:
                    raise state.error
        finally:
            for state in states:
                state.error = None  # Its traceback holds the whole batch, which must not wait for the collector.

    def _advance(self, batch: Sequence[DenoiseState], velocities: Sequence[list[Velocities]]) -> None:
        """A request that needs nothing from its caller is queued again at once, so that caller never wakes."""
        present = []
        for state, own_velocities in zip(batch, velocities, strict=True):
            if state not in self.scheduler.accounts:  # Ctrl-C has withdrawn it.
                continue
            try:
                state.guide(own_velocities)  # A guider has state, so this is never repeated.
                present.append(state)
            except Exception as error:
                state.error = error
        try:
            solve_together([segment for state in present for segment in state.segments])
        except Exception as error:
            for state in present:
                state.error = error
            present = []

        continuing = []
        for state in present:
            try:
                state.finish_step(was_shared=len(batch) > 1)
                if not state.done and not state.has_callback:
                    state.prepare_step()
                    continuing.append(state)
            except Exception as error:
                state.error = error
        with self._lock.mutex:
            self.scheduler.finish(batch)
            self._queue(*continuing)
