"""Continuous batching: which tokens of which requests make up the next forward pass. It holds no tensors."""

import math
from collections import deque
from typing import NamedTuple

from omni_pipelines.kv.caches import HybridCache, PagedCache
from omni_pipelines.kv.tree import common_prefix_length
from omni_pipelines.text.decoding import Choices, Window
from omni_pipelines.text.request import EngineRequest

_TOKENS_AHEAD = 256
_TOKENS_WORTH_WAITING_FOR = 128


class ScheduledChunk(NamedTuple):
    request: EngineRequest
    window: Window
    is_partial_prefill: bool  # It samples nothing, and the request's own window comes in a later step.


class TextScheduler:
    """The oldest request always runs. When the K/V cache is full, the youngest are preempted (suspended)."""

    def __init__(
        self, cache: PagedCache, max_batch_size: int, max_batch_tokens: int, max_util_for_resume: float
    ) -> None:
        self.cache = cache
        self.max_batch_size = max_batch_size
        self.max_batch_tokens = max_batch_tokens
        self.max_util_for_resume = max_util_for_resume
        self.waiting: deque[EngineRequest] = deque()
        self.running: list[EngineRequest] = []
        self.suspensions = 0

    def plan(self) -> list[ScheduledChunk]:
        self.retire()
        chunks: list[ScheduledChunk] = []
        budget = self.max_batch_tokens
        suspensions_before = self.suspensions
        while budget > 0:
            if len(chunks) >= len(self.running):
                # Every running request is scheduled. Admit another, unless this step has had to preempt one.
                has_preempted = self.suspensions != suspensions_before
                if has_preempted or not self._admit():
                    break
            request = self.running[len(chunks)]
            chunk = _next_chunk(request, budget)
            if self.cache.reserve(request.block_table, chunk.window.context):
                chunks.append(chunk)
                budget -= len(chunk.window.ids)
            else:
                self.suspend_youngest()
        return chunks

    def finish(self, chunk: ScheduledChunk, choices: Choices) -> None:
        request = chunk.request
        if not all(math.isfinite(value) for row in choices for value in row):
            request.error = FloatingPointError("The logits are NaN or infinite. If the dtype is float16, try bfloat16.")
            return
        if not chunk.is_partial_prefill:
            request.passes += 1
            try:
                request.advance(choices)
            except ValueError as error:  # Its schema could not go on, which concerns no other request.
                request.error = error
        self.cache.commit(request.block_table, request.decoding.tokens, chunk.window.settled)

    def retire(self) -> None:
        for request in [request for request in self.running if request.finished]:
            self.cache.commit(request.block_table, request.decoding.tokens, request.block_table.length, last=True)
            self.cache.release(request.block_table)
            self.running.remove(request)
        for request in [request for request in self.waiting if request.finished]:  # cancelled
            self.cache.release(request.block_table)
            self.waiting.remove(request)

    def suspend_youngest(self) -> None:
        request = self.running.pop()
        self.waiting.appendleft(request)
        self.cache.suspend(request.block_table)
        self.suspensions += 1

    def _admit(self) -> bool:
        """Start the first waiting request, if the running ones keep room to grow. Else it would soon be preempted."""
        if not self.waiting or len(self.running) == self.max_batch_size:
            return False
        if self.running and (self.running[0].runs_alone or self.waiting[0].runs_alone):
            return False
        if self.running and self.cache.in_use > self.max_util_for_resume * self.cache.capacity:
            return False
        request = self.waiting[0]
        decoding = request.decoding
        block_table = request.block_table
        window = decoding.window()
        if not block_table.blocks or any(block.place is None for block in block_table.blocks):
            decoding.lose_scratch()
        if not self.cache.start(block_table, decoding.tokens[: window.start], window.context, decoding.block):
            return False
        self._reserve_ahead(request)
        if not request.passes:
            request.reused_tokens = request.reused_tokens or block_table.length
        self.running.append(self.waiting.popleft())
        return True

    def _reserve_ahead(self, request: EngineRequest) -> None:
        """Pages that are taken together lie together, and a CPU then attends to them without gathering them first."""
        cache = self.cache
        tokens = min(request.decoding.longest, len(request.decoding.tokens) + _TOKENS_AHEAD)
        is_roomy = cache.stats.free_pages > self.max_batch_size * cache.pages_for(_TOKENS_AHEAD)
        if is_roomy and cache.pool.device.type == "cpu":
            cache.reserve(request.block_table, tokens)


class HybridScheduler(TextScheduler):
    """For a model with recurrent layers, whose prefixes are reusable only where a prefill has taken a snapshot."""

    cache: HybridCache

    def _admit(self) -> bool:
        if self.waiting and any(_saves_a_prefix_for(running, self.waiting[0]) for running in self.running):
            return False
        if not super()._admit():
            return False
        request = self.running[-1]
        prefill = _prefill_of(request)
        # The prompt's end is before its last token, which the same prompt has to run again for its logits.
        boundaries = [*request.layout.boundaries, len(prefill)]
        # The prompts of one call often start alike, and the next is not yet in the cache to show where they branch.
        if self.waiting and self.waiting[0].block_table.salt == request.block_table.salt:
            boundaries.append(common_prefix_length(prefill, _prefill_of(self.waiting[0])))
        self.cache.plan_snapshots(request.block_table, prefill, boundaries)
        return True


def _prefill_of(request: EngineRequest) -> list[int]:
    return request.decoding.tokens[: request.decoding.window().start]


def _saves_a_prefix_for(running: EngineRequest, waiting: EngineRequest) -> bool:
    """Whether `running` is on its way to a snapshot that spares `waiting` enough work to be worth the wait."""
    points = running.block_table.snapshot_points
    if not points or running.block_table.salt != waiting.block_table.salt:
        return False
    shared = common_prefix_length(running.decoding.tokens, _prefill_of(waiting))
    return any(running.reused_tokens + _TOKENS_WORTH_WAITING_FOR <= point <= shared for point in points)


def _next_chunk(request: EngineRequest, budget: int) -> ScheduledChunk:
    """The request's window, after the tokens that still need a prefill.

    It is only a part of those if they are over budget, or if a snapshot is due among them.
    """
    decoding = request.decoding
    computed = request.block_table.length
    window = decoding.window()
    prefill = decoding.tokens[computed : window.start]
    snapshot_points = request.block_table.snapshot_points
    if snapshot_points:
        budget = min(budget, snapshot_points[0] - computed)
    if prefill and len(prefill) + len(window.ids) > budget:
        blocks = max(1, budget // decoding.block)
        ids = prefill[: blocks * decoding.block]
        end = computed + len(ids)
        partial = Window(computed, ids, context=end, logits=[], settled=end)
        return ScheduledChunk(request, partial, is_partial_prefill=True)

    rows = [row + len(prefill) for row in window.logits]
    extended = window._replace(start=window.start - len(prefill), ids=[*prefill, *window.ids], logits=rows)
    return ScheduledChunk(request, extended, is_partial_prefill=False)
