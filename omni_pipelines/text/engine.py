"""The engine has no thread of its own: of the callers who wait for a result, one steps it for all."""

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

import omni_kernels as kernels
from omni_models.llm.models import CausalLM
from omni_models.runtime.fingerprint import fingerprint
from omni_models.runtime.graphs import frozen_state
from omni_models.runtime.memory import free_bytes, keep_freed_memory
from omni_pipelines.kv.caches import PagedCache, quota_pages, uses_v2
from omni_pipelines.kv.config import KVCacheConfig, KVCacheStats
from omni_pipelines.kv.storage import PagePool, PageShape
from omni_pipelines.text.fixed import FixedPasses
from omni_pipelines.text.request import Request
from omni_pipelines.text.runner import run_model, run_pass
from omni_pipelines.text.scheduler import Scheduler


class Engine:
    def __init__(
        self, model: CausalLM, config: KVCacheConfig, max_batch_size: int, max_batch_tokens: int, *, shares_device: bool
    ) -> None:
        self.model, self.config, self.shares_device = model, config, shares_device
        self.max_batch_size, self.max_batch_tokens = max_batch_size, max_batch_tokens
        self.is_v2 = uses_v2(config, model.get_preferred_kv_cache_manager_version(model.config))
        self.scheduler: Scheduler | None = None
        self.fixed: FixedPasses | None = None
        self._unplaced: list[Request] = []
        self._weights: object = None
        self._changes_seen = model.weights_lock.changes
        self._turns, self._busy, self._wanted = threading.Condition(), False, 0
        keep_freed_memory()

    @property
    def stats(self) -> KVCacheStats:
        with self._turn():
            scheduler = self.scheduler
            return replace(scheduler.cache.stats, suspensions=scheduler.suspensions) if scheduler else KVCacheStats()

    def submit(self, requests: list[Request]) -> None:
        """All of them or none."""
        with self._turn():
            self._notice_new_weights()
            for request in requests:
                if error := _too_large(request, self._ready()):
                    raise error
            self._ready().waiting.extend(requests)

    def wait(self, ready: Callable[[], bool]) -> None:
        while True:
            with self._turns:
                self._turns.wait_for(lambda: ready() or not (self._busy or self._wanted))
                if ready():
                    return
                self._busy = True
            try:
                self._step()
            finally:
                self._end_turn()

    def cancel(self, requests: Iterable[Request]) -> None:
        """Needs no turn, since the garbage collector may call it in the middle of one. The next step tidies up."""
        for request in requests:
            request.finish_reason = request.finish_reason or "cancelled"

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For changing the model. The cache is empty afterwards."""
        with self._turn():
            yield
            self._forget()
            if self.fixed is not None:
                self.fixed.weights = frozen_state(self.model)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """The engine to oneself, ahead of the next step."""
        with self._turns:
            self._wanted += 1
            try:
                self._turns.wait_for(lambda: not self._busy)
            finally:
                self._wanted -= 1
            self._busy = True
        try:
            if self.scheduler is not None:
                self.scheduler.retire()
            yield
        finally:
            self._end_turn()

    def _end_turn(self) -> None:
        with self._turns:
            self._busy = False
            self._turns.notify_all()

    def _notice_new_weights(self) -> None:
        self._changes_seen = self.model.weights_lock.changes
        if (weights := (fingerprint(self.model), self.model.device)) != self._weights:
            self._forget()
            self._weights = weights
        if self.fixed is not None:
            self.fixed.weights = frozen_state(self.model)

    def _step(self) -> None:
        if self.model.weights_lock.changes != self._changes_seen:  # A stream does not hold the lock between its pieces.
            self._notice_new_weights()
        scheduler = self._ready()
        try:
            if pieces := scheduler.plan():
                chosen = run_pass(self.model, scheduler.cache, pieces, self.fixed)
                for piece, choices in zip(pieces, chosen, strict=True):
                    scheduler.finish(piece, choices)
            scheduler.retire()
        except BaseException as error:  # Ctrl-C may land anywhere, so no bookkeeping can be trusted after it
            for request in scheduler.running or list(scheduler.waiting)[:1]:
                request.error = error if isinstance(error, Exception) else InterruptedError("Its pass was interrupted.")
            self._forget()
            scheduler.cache = None  # or the traceback would keep the pool, and the next quota would be what is left
            traceback.clear_frames(error.__traceback__)
            if not isinstance(error, Exception):
                raise

    def _forget(self) -> None:
        """Unfinished requests will compute their K/V again."""
        if old := self.scheduler:
            self.scheduler = None
            self._unplaced += [request for request in (*old.running, *old.waiting) if not request.finished]
            for request in self._unplaced:
                request.lease = request.new_lease()

    def _ready(self) -> Scheduler:
        """The quota is settled here, at the first request, when the device is known."""
        if self.scheduler is None:
            self.scheduler = self._new_scheduler()
            for request in self._unplaced:  # the new quota may be smaller
                request.error = _too_large(request, self.scheduler)
            self.scheduler.waiting.extend(self._unplaced)
            self._unplaced = []
        return self.scheduler

    def _new_scheduler(self) -> Scheduler:
        spec, device = self.model.spec, self.model.device
        sizes = (self.config.tokens_per_block, spec.num_key_value_heads, spec.head_dim)
        shape = PageShape(spec.num_hidden_layers, 2, *sizes, self.model.dtype)
        spare = free_bytes(device) - (self._peak_of_a_pass(shape) if self.config.profile_memory else 0)
        pages = quota_pages(
            self.config, shape, spare, 0.9 if device.type == "cuda" and not self.shares_device else 0.25
        )
        cache = PagedCache(self.config, shape, pages, device, is_v2=self.is_v2)
        return Scheduler(cache, self.max_batch_size, self.max_batch_tokens, self.config.max_util_for_resume)

    @torch.inference_mode()
    def _peak_of_a_pass(self, shape: PageShape) -> int:
        """Bytes, measured on a GPU and estimated elsewhere."""
        spec, device, count = self.model.spec, self.model.device, self.max_batch_tokens
        rows = self.max_batch_size if self.model.mask_token_id is None else count  # of logits
        if device.type != "cuda":
            return 4 * (count * 4 * (spec.intermediate_size + spec.hidden_size) + rows * spec.vocab_size)
        pool = PagePool(shape, -(-count // shape.tokens), device)
        pool.ensure(pool.capacity)
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        row = kernels.PagedRow(0, count, count, range(pool.capacity))
        # The ids vary, because the kernels check themselves on this first pass.
        ids = [position % spec.vocab_size for position in range(count)]
        self.model.logits(run_model(self.model, pool, [row], ids)[:rows])
        return torch.cuda.max_memory_allocated(device) - before


def _too_large(request: Request, scheduler: Scheduler) -> ValueError | None:
    cache, longest = scheduler.cache, request.decoding.longest
    if cache.pages_for(longest) <= cache.capacity:
        return None
    return ValueError(
        f"The prompt and `max_new_tokens` need {longest:,} tokens, but the whole K/V cache holds "
        f"{cache.capacity * cache.page_size:,}. Ask for fewer, or raise the limit in `kv_cache_config`."
    )
