"""Calls that run in the background. Each has a thread while it runs, and the engine batches their steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from omni_models.runtime.rollback import deferred_interrupts
from omni_models.runtime.thread_state import thread_state
from omni_pipelines.cosmos3.context import CallContext
from omni_pipelines.cosmos3.plan import Plan
from omni_pipelines.diffusion.engine import Engine
from omni_pipelines.diffusion.scheduler import Scheduler
from omni_pipelines.spec.errors import ArgumentError

Work = Callable[[Plan[Any], Callable[[CallContext], None]], Any]  # It reports its context when it starts.
_NOISE = ("latents", "sound_latents", "action_latents")
_IS_INSIDE_A_CALL = ContextVar("is_inside_a_submitted_call", default=False)
_QUEUES: WeakKeyDictionary[Engine, "CallQueue"] = WeakKeyDictionary()


@dataclass(frozen=True)
class _EitherEvent:
    ours: threading.Event
    callers: threading.Event | None

    def is_set(self) -> bool:
        return self.ours.is_set() or (self.callers is not None and self.callers.is_set())


def _for_later(plan: Plan[Any], stop: threading.Event) -> Plan[Any]:
    """The plan with its own copies of the caller's noise, which may be overwritten before the call starts."""
    request = plan.request
    if request.generator is not None:
        raise ArgumentError("`generator` would be drawn from later, on another thread. Submit a `seed` or `latents`.")
    noise = {name: value.clone() for name in _NOISE if (value := getattr(request, name, None)) is not None}
    return replace(plan, request=request.model_copy(update=noise | {"cancel": _EitherEvent(stop, request.cancel)}))


class CallFuture(Future[Any]):
    """What `pipe.submit(...)` returns.

    Unlike other futures it can be cancelled while it runs. It counts as cancelled at once, and its work stops within a
    step. `concurrent.futures.wait` returns only when that has happened.
    """

    def __init__(self, plan: Plan[Any], work: Work, device: torch.device) -> None:
        super().__init__()
        self.plan = plan
        self._stop = threading.Event()
        self._call: Callable[[], Any] | None = partial(work, _for_later(plan, self._stop), self._note_context)
        self._context: CallContext | None = None
        self._has_started = False
        self._submitters_state = thread_state(device)

    def cancel(self) -> bool:
        """Stop the call, whether it is waiting or running."""
        self._stop.set()
        return super().cancel()

    def running(self) -> bool:
        return self._has_started and not self.done()

    @property
    def progress(self) -> float:
        """The share of the denoising steps that are done, from 0 to 1."""
        if self.done() and not self.cancelled() and self.exception() is None:
            return 1.0
        context = self._context
        return min(1.0, context.stats.steps / max(1, self.plan.steps)) if context else 0.0

    def denoised(self) -> Tensor | None:
        """The last step's estimate of the clean latents, for a preview. None unless the call is denoising."""
        context = self._context
        estimate = context.steering.denoised if context else None
        return estimate() if estimate else None

    def _outcome(self) -> tuple[Any, BaseException | None]:
        assert self._call is not None
        outside = _IS_INSIDE_A_CALL.set(True)
        try:
            with self._submitters_state.applied():
                return self._call(), None
        except BaseException as error:
            return None, error
        finally:
            _IS_INSIDE_A_CALL.reset(outside)

    def _note_context(self, context: CallContext) -> None:
        self._context = context

    def _settle(self, result: Any, error: BaseException | None) -> None:
        self._call = self._context = None  # They hold the models.
        if not self.set_running_or_notify_cancel():
            return
        if error is None:
            self.set_result(result)
        else:
            self.set_exception(error)


class CallQueue:
    """The submitted calls of one engine. They start in order, as its scheduler admits them."""

    def __init__(self, scheduler: Scheduler[Any]) -> None:
        self._scheduler = scheduler
        self._lock = threading.Lock()
        self._waiting: dict[CallFuture, float] = {}  # with the tokens of each
        self._running: dict[CallFuture, float] = {}

    @classmethod
    def of(cls, engine: Engine) -> "CallQueue":
        return _QUEUES.setdefault(engine, cls(engine.scheduler))

    def add(self, future: CallFuture, tokens: float) -> None:
        """A submitted call's callback may wait for this one while it holds a place, so then no place is needed."""
        if _IS_INSIDE_A_CALL.get():
            future._has_started = True
            self._start(future)
            return
        with self._lock:
            self._waiting[future] = tokens
        future.add_done_callback(self._drop_if_waiting)
        self._start_admitted()

    def _drop_if_waiting(self, future: Any) -> None:
        with self._lock:
            was_waiting = self._waiting.pop(future, None) is not None
        if was_waiting:
            future._settle(None, None)

    def _start_admitted(self) -> None:
        with deferred_interrupts():  # A call that has a place but no thread would keep that place for ever.
            with self._lock:
                admitted = self._scheduler.admit(self._waiting, self._running.values())
                for future in admitted:
                    self._running[future] = self._waiting.pop(future)
                    future._has_started = True
            for future in admitted:
                self._start(future)

    def _start(self, future: CallFuture) -> None:
        thread = threading.Thread(target=lambda: self._end(future, *future._outcome()), name="omni-call", daemon=False)
        try:
            thread.start()
        except RuntimeError as error:  # The system has no thread left.
            self._end(future, None, error)

    def _end(self, future: CallFuture, result: Any, error: BaseException | None) -> None:
        with self._lock:
            self._running.pop(future, None)
        self._start_admitted()
        future._settle(result, error)
