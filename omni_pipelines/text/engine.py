"""The text engine. It has no thread of its own: one of the waiting callers runs each step for the whole batch."""

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import Event
from typing import Any

import torch

import omni_kernels as kernels
from omni_models.llm.causal import CausalLM
from omni_models.llm.models import Cosmos3Reasoner
from omni_models.loading.quantization import require_matmul
from omni_models.runtime.fingerprint import fingerprint
from omni_models.runtime.graphs import frozen_state
from omni_models.runtime.memory import free_bytes, keep_freed_memory
from omni_models.runtime.rollback import deferred_interrupts
from omni_models.runtime.step_lock import StepLock
from omni_pipelines.kv.caches import HybridCache, PagedCache, quota_bytes, quota_pages, quota_slots, uses_v2
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.kv.state_pool import StatePool, StateShape
from omni_pipelines.kv.storage import PagePool, PageShape
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.graph_runner import DecodeGraphRunner
from omni_pipelines.text.mixer_states import LiveStates, page_shape, state_shape
from omni_pipelines.text.request import EngineRequest
from omni_pipelines.text.runner import run_forward_pass, run_model
from omni_pipelines.text.scheduler import HybridScheduler, TextScheduler
from omni_pipelines.text.vision_cache import VisionEncoderCache


class TextEngine:
    def __init__(
        self,
        model: CausalLM,
        vision_cache: VisionEncoderCache,
        config: KVCacheConfig,
        max_batch_size: int,
        max_batch_tokens: int,
    ) -> None:
        self.model = model
        self.vision_cache = vision_cache
        self.config = config
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self.is_v2 = uses_v2(config, model.get_preferred_kv_cache_manager_version(model.config))
        self.scheduler: TextScheduler | None = None
        self.graph_runner: DecodeGraphRunner | None = None
        self._unplaced: list[EngineRequest] = []  # unfinished requests of a discarded scheduler, for the next one
        self._weights: object = None
        self._changes_seen = model.weights_lock.changes
        self._lock = StepLock()
        keep_freed_memory()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty cache, and is not compiled."""
        return type(self), (self.model, self.vision_cache, self.config, self.max_batch_size, self.max_batch_tokens)

    @property
    def stats(self) -> KVCacheStats:
        with self._turn():
            scheduler = self.scheduler
            if scheduler is None:
                return KVCacheStats()
            return replace(scheduler.cache.stats, suspensions=scheduler.suspensions)

    @property
    def cache_tokens(self) -> int:
        with self._turn():
            cache = self._ready().cache
            return cache.capacity * cache.page_size

    def complete(self, requests: Sequence[EngineRequest], cancel: Event | None) -> None:
        with self.model.weights_lock.using(), self.running(requests):
            for request in requests:
                if self.wait(request, lambda: cancel is not None and cancel.is_set()):
                    raise InterruptedError("The call was cancelled.")

    @contextmanager
    def running(self, requests: Sequence[EngineRequest]) -> Iterator[None]:
        """Queues the requests, and cancels those that are unfinished when the block ends."""
        try:
            with self.model.weights_lock.using():
                self._submit(requests)
            yield
        finally:
            # This takes no lock, since the garbage collector may run it during a step. The next step frees them.
            for request in requests:
                request.finish_reason = request.finish_reason or "cancelled"

    def wait(self, request: EngineRequest, ready: Callable[[], bool]) -> bool:
        """Runs steps, unless another thread does, until `ready()` or the request's end. True if it is still running."""
        with self.model.weights_lock.using():
            self._lock.wait_or_drive(self._step, until=lambda: request.finished or ready())
        if request.error is not None:
            raise request.error
        return not request.finished

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops the engine so that the model can be changed. The K/V cache is empty afterwards."""
        with self._turn():
            yield
            self._forget()
            if self.graph_runner is not None:
                self.graph_runner.weights = frozen_state(self.model)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Exclusive access to the engine, granted before the next step starts."""
        with self._lock.paused():
            if self.scheduler is not None:
                with deferred_interrupts():
                    self.scheduler.retire()
            yield

    def _submit(self, requests: Sequence[EngineRequest]) -> None:
        """Queue all of the requests, or none if one is too large for the K/V cache."""
        require_matmul(self.model.quantization, self.model.device)
        if any(request.layout.spans for request in requests):
            # Load it here, so that a failure ends only this call.
            self.vision_cache.tower(self.model.device, self.model.dtype)
        with self._turn():
            self._notice_new_weights()
            for request in requests:
                error = _too_large(request, self._ready())
                if error is not None:
                    raise error
            self._ready().waiting.extend(requests)

    def _notice_new_weights(self) -> None:
        self._changes_seen = self.model.weights_lock.changes
        # A forked child starts afresh too, or it would write into its parent's disk tier.
        weights = (fingerprint(self.model), self.model.device, os.getpid())
        if weights != self._weights:
            self._forget()
            self._weights = weights
        if self.graph_runner is not None:
            self.graph_runner.weights = frozen_state(self.model)

    def _step(self) -> None:
        # A stream releases the weights lock between its pieces, so the weights may have changed.
        if self.model.weights_lock.changes != self._changes_seen:
            self._notice_new_weights()
        scheduler = self._ready()
        try:
            chunks = scheduler.plan()
            if chunks:
                chosen = run_forward_pass(self.model, scheduler.cache, chunks, self.vision_cache, self.graph_runner)
                for chunk, choices in zip(chunks, chosen, strict=True):
                    scheduler.finish(chunk, choices)
            scheduler.retire()
        except BaseException as error:  # Ctrl-C may land anywhere, so no bookkeeping can be trusted after it
            failed = scheduler.running or list(scheduler.waiting)[:1]
            for request in failed:
                if not isinstance(error, Exception):
                    request.error = InterruptedError("Its forward pass was interrupted.")
                elif len(failed) > 1:  # One may be at fault, or all together may need too much memory.
                    request.runs_alone = True
                else:
                    request.error = error
            self._forget()
            # The traceback would otherwise keep the pool alive, and the next quota would be only the memory left over.
            del scheduler.cache
            traceback.clear_frames(error.__traceback__)
            if not isinstance(error, Exception):
                raise

    def _forget(self) -> None:
        """Discard the scheduler and its K/V cache. Unfinished requests will recompute their K/V."""
        self.vision_cache.forget_features()
        old = self.scheduler
        if old is None:
            return
        with deferred_interrupts():  # Other threads' requests must not be lost on the way.
            self.scheduler = None
            self._unplaced += [request for request in (*old.running, *old.waiting) if not request.finished]
            for request in self._unplaced:
                request.block_table = request.new_block_table()

    def _ready(self) -> TextScheduler:
        """The scheduler. It is created at the first request, when the device is known and the quota can be set."""
        if self.scheduler is None:
            scheduler = self._new_scheduler()
            for request in self._unplaced:  # the new quota may be smaller
                request.error = _too_large(request, scheduler)
            scheduler.waiting.extend(self._unplaced)
            self.scheduler, self._unplaced = scheduler, []
        return self.scheduler

    def _new_scheduler(self) -> TextScheduler:
        config, device = self.config, self.model.device
        page = page_shape(self.model, config.tokens_per_block)
        state = state_shape(self.model)
        spare_bytes = free_bytes(device)
        if config.profile_memory:
            spare_bytes -= self._peak_forward_bytes(page, state)
            spare_bytes -= state.nbytes if state else 0  # A snapshot passes through a buffer of that size.
        has_own_gpu = device.type == "cuda" and not isinstance(self.model, Cosmos3Reasoner)
        quota = quota_bytes(config, spare_bytes, default_fraction=0.9 if has_own_gpu else 0.25)
        limits = (self.max_batch_size, self.max_batch_tokens, config.max_util_for_resume)
        if state is None:
            pages = quota_pages(config, page, quota)
            return TextScheduler(PagedCache(config, page, pages, device, is_v2=self.is_v2), *limits)
        slots = quota_slots(page, state, quota, self.max_batch_size)
        pages = quota_pages(config, page, quota - slots * state.nbytes)
        states = StatePool(state, slots, device)
        return HybridScheduler(HybridCache(config, page, pages, states, is_v2=self.is_v2), *limits)

    @torch.inference_mode()
    def _peak_forward_bytes(self, shape: PageShape, state: StateShape | None) -> int:
        """The peak memory of the largest forward pass in bytes, measured on a GPU and estimated elsewhere."""
        spec = self.model.spec
        device = self.model.device
        count = self.max_batch_tokens
        rows = self.max_batch_size if self.model.mask_token_id is None else count  # of logits
        if device.type != "cuda":
            experts = self.model.decoder_config().experts
            routed_width = experts.per_token * (experts.width + spec.hidden_size) if experts else 0
            activations = count * 4 * (max(spec.intermediate_size, routed_width) + spec.hidden_size)
            logits = rows * spec.vocab_size
            return 4 * (activations + logits)  # in float32
        pages = -(-count // shape.tokens)  # rounded up
        pool = PagePool(shape, pages, device)
        pool.ensure(pool.capacity)
        states = None
        if state is not None:
            states = LiveStates(StatePool(state, 1, device), [kernels.StateRow(count, slot=0, is_new=True)])
            states.pool.ensure(1)
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        row = kernels.PagedRow(0, count, count, range(pool.capacity))
        # The ids vary, because the kernels check themselves on this first forward pass.
        tokens = [(at % spec.vocab_size, (at, at, at)) for at in range(count)]
        hidden_states = run_model(self.model, pool, [row], tokens, states)
        if self.model.writes_text:
            self.model.logits(hidden_states[:rows])
        return torch.cuda.max_memory_allocated(device) - before


def _too_large(request: EngineRequest, scheduler: TextScheduler) -> ContextLengthError | None:
    cache = scheduler.cache
    longest = request.decoding.longest
    if cache.pages_for(longest) <= cache.capacity:
        return None
    return ContextLengthError(
        "The prompt and `max_new_tokens` need {:,} tokens, but the whole K/V cache holds {:,}. Ask for fewer, or "
        "raise the limit in `kv_cache_config`.",
        longest,
        cache.capacity * cache.page_size,
    )
