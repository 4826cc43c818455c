"""Lets the callers of an engine that has no thread of its own take turns at stepping it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class StepLock:
    """One thread at a time steps the engine, for all of its requests, while the others wait.

    As in `WeightsLock`, each hold is a token, which a `finally` drops before it calls any Python function.
    """

    def __init__(self) -> None:
        self.mutex = threading.RLock()  # The conditions of `wait_or_drive` are evaluated under it.
        self._changed = threading.Condition(self.mutex)
        self._holds: dict[object, int] = {}  # of the one thread that is in a step or has paused the engine, with its id
        self._queued: set[object] = set()  # of those that wait to pause it
        self._awaited: dict[object, Callable[[], bool]] = {}  # what each caller waits for

    def require_outside_step(self) -> None:
        """A thread that is stepping the engine would wait for ever for a step or a pause of its own."""
        thread = threading.get_ident()
        if any(owner == thread and hold in self._awaited for hold, owner in self._holds.copy().items()):
            raise RuntimeError(
                "A pipeline cannot be called from inside one of its own steps, such as from a guider or a forward "
                "hook. Call it from `callback_on_step_end`, or between calls."
            )

    def wait_or_drive(
        self, step: Callable[[], None], *, until: Callable[[], bool], may_drive: Callable[[], bool] = lambda: True
    ) -> None:
        """Blocks until the condition holds, and meanwhile calls `step` whenever the engine is free."""
        self.require_outside_step()
        hold, thread = object(), threading.get_ident()

        def is_its_turn() -> bool:
            return self._holds.keys() <= {hold} and not self._queued and may_drive()

        try:
            while True:
                with self.mutex:
                    self._awaited[hold] = until
                    if hold in self._holds and not is_its_turn():
                        del self._holds[hold]
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: until() or is_its_turn())
                    if until():
                        return
                    self._holds[hold] = thread
                    # A thread that wakes in vain takes the GIL from this one, so they sleep while it goes on driving.
                    if any(is_met() for is_met in self._awaited.copy().values()):
                        self._changed.notify_all()
                step()
        finally:
            self._holds.pop(hold, None)
            self._awaited.pop(hold, None)
            with self.mutex:
                self._changed.notify_all()

    def wake_waiters(self) -> None:
        with self.mutex:
            self._changed.notify_all()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Exclusive access to the engine, granted before the next step starts."""
        self.require_outside_step()
        hold = object()
        try:
            with self.mutex:
                self._queued.add(hold)
                self._changed.wait_for(lambda: not self._holds)
                self._holds[hold] = threading.get_ident()
                self._queued.discard(hold)
            yield
        finally:
            self._queued.discard(hold)
            self._holds.pop(hold, None)
            with self.mutex:
                self._changed.notify_all()
