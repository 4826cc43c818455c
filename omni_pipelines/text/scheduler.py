"""Continuous batching: which tokens of which requests make up the next pass. No tensors here."""

import math
from collections import deque
from typing import Any, NamedTuple

from omni_pipelines.text.decoding import Choices, Window
from omni_pipelines.text.request import Request


class Piece(NamedTuple):
    request: Request
    window: Window
    is_chunk: bool  # it only catches up on known tokens, and the request's own window is still to come


class Scheduler:
    """The oldest request always runs. To make room for it, the youngest are suspended."""

    def __init__(self, cache: Any, max_batch_size: int, max_batch_tokens: int, max_util_for_resume: float) -> None:
        self.cache, self.max_batch_size, self.max_batch_tokens = cache, max_batch_size, max_batch_tokens
        self.max_util_for_resume = max_util_for_resume
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.suspensions = 0

    def plan(self) -> list[Piece]:
        self.retire()
        pieces: list[Piece] = []
        budget, suspensions = self.max_batch_tokens, self.suspensions
        while budget > 0 and (len(pieces) < len(self.running) or (suspensions == self.suspensions and self._admit())):
            request = self.running[len(pieces)]
            piece = _next_piece(request, budget)
            if self.cache.reserve(request.lease, piece.window.context):
                pieces.append(piece)
                budget -= len(piece.window.ids)
            else:
                self.suspend_youngest()
        return pieces

    def finish(self, piece: Piece, choices: Choices) -> None:
        request = piece.request
        if not all(math.isfinite(score) for _, score in choices):
            request.error = FloatingPointError("The logits are NaN or infinite. If the dtype is float16, try bfloat16.")
            return
        if not piece.is_chunk:
            request.passes += 1
            request.advance(choices)
        self.cache.commit(request.lease, request.decoding.tokens, piece.window.settled)

    def retire(self) -> None:
        for request in [request for request in self.running if request.finished]:
            self.cache.commit(request.lease, request.decoding.tokens, request.lease.length, last=True)
            self.cache.release(request.lease)
            self.running.remove(request)
        for request in [request for request in self.waiting if request.finished]:  # cancelled
            self.cache.release(request.lease)
            self.waiting.remove(request)

    def suspend_youngest(self) -> None:
        self.waiting.appendleft(request := self.running.pop())
        self.cache.suspend(request.lease)
        self.suspensions += 1

    def _admit(self) -> bool:
        """Leaves the running requests some room to grow, or the newcomer would be suspended at once."""
        if not self.waiting or len(self.running) == self.max_batch_size:
            return False
        if self.running and self.cache.in_use > self.max_util_for_resume * self.cache.capacity:
            return False
        request = self.waiting[0]
        decoding, lease, window = request.decoding, request.lease, request.decoding.window()
        if not lease.blocks or any(block.place is None for block in lease.blocks):
            decoding.lose_scratch()
        if not self.cache.start(lease, decoding.tokens[: window.start], window.context, decoding.block):
            return False
        if not request.passes:
            request.reused_tokens = request.reused_tokens or lease.length
        self.running.append(self.waiting.popleft())
        return True


def _next_piece(request: Request, budget: int) -> Piece:
    """The request's window, behind the known tokens that have no K/V yet, or as many of those as fit."""
    decoding, done, window = request.decoding, request.lease.length, request.decoding.window()
    behind = decoding.tokens[done : window.start]
    if behind and len(behind) + len(window.ids) > budget:
        chunk = behind[: max(1, budget // decoding.block) * decoding.block]
        return Piece(request, Window(done, chunk, done + len(chunk), [], done + len(chunk)), True)
    rows = [row + len(behind) for row in window.logits]
    return Piece(
        request, window._replace(start=window.start - len(behind), ids=[*behind, *window.ids], logits=rows), False
    )
