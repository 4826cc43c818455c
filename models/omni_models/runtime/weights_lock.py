"""Lets any number of calls use a model's weights, or one thread change them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class WeightsLock:
    """A readers-writer lock. A waiting change goes before new calls, or a busy model would never let it through.

    Each hold is a token in a dict, and is released in a `finally` that calls nothing of ours. So Ctrl-C may land
    anywhere without leaving the lock held.
    """

    def __init__(self) -> None:
        self.changes = 0  # how often the weights have changed, for those who cache results between two holds
        self._released = threading.Condition()
        self._users: dict[object, int] = {}  # the thread of each hold
        self._changers: dict[object, int] = {}  # the same, in order of arrival. Only the first may go ahead.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a model has weights of its own.

    @contextmanager
    def using(self) -> Iterator[None]:
        hold, thread = object(), threading.get_ident()
        try:
            with self._released:
                is_nested = thread in self._users.values() or thread in self._changers.values()
                if not is_nested:
                    self._released.wait_for(lambda: not self._changers)
                self._users[hold] = thread
            yield
        finally:
            with self._released:
                self._users.pop(hold, None)
                self._released.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        hold, thread = object(), threading.get_ident()
        try:
            with self._released:
                if thread in self._users.values():
                    raise RuntimeError(
                        "Weights cannot change from inside a call, such as in `callback_on_step_end`. Change them "
                        "between calls, or choose adapters for one call with `lora=`."
                    )
                self._changers[hold] = thread
                self._released.wait_for(lambda: not self._users and next(iter(self._changers.values())) == thread)
                self.changes += 1
            yield
        finally:
            with self._released:
                self._changers.pop(hold, None)
                self._released.notify_all()
