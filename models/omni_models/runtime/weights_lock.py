"""Lets any number of calls use a model's weights, or one thread change them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class WeightsLock:
    """A readers-writer lock. A waiting change goes before new calls, or a busy model would never let it through.

    It is written to survive Ctrl-C. Each hold is a token, which a `finally` drops before it calls any Python function,
    and `with` takes the mutex itself, because a `Condition` would do that in Python code.
    """

    def __init__(self) -> None:
        self.changes = 0  # It rises whenever the weights may have changed, which tells a cache to check them again.
        self._mutex = threading.RLock()
        self._released = threading.Condition(self._mutex)
        self._users: dict[object, int] = {}  # the thread of each hold
        self._changers: dict[object, int] = {}  # the same, in order of arrival. Only the first may go ahead.

    @property
    def in_use(self) -> bool:
        return bool(self._users)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a model has weights of its own.

    @contextmanager
    def using(self) -> Iterator[None]:
        hold, thread = object(), threading.get_ident()
        try:
            with self._mutex:
                is_nested = thread in list(self._users.values()) + list(self._changers.values())
                if not is_nested:
                    self._released.wait_for(lambda: not self._changers)
                self._users[hold] = thread
            yield
        finally:
            self._users.pop(hold, None)
            with self._mutex:
                self._released.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        hold, thread = object(), threading.get_ident()
        try:
            with self._mutex:
                if thread in list(self._users.values()):
                    raise RuntimeError(
                        "Weights cannot change from inside a call, such as in `callback_on_step_end`. Change them "
                        "between calls, or choose adapters for one call with `lora=`."
                    )
                self._changers[hold] = thread
                self._released.wait_for(lambda: not self._users and self._first_changer() == thread)
                self.changes += 1
            yield
        finally:
            self._changers.pop(hold, None)
            with self._mutex:
                self._released.notify_all()

    def _first_changer(self) -> int:
        first, *_ = list(self._changers.values())  # This copies, since a token can be dropped without the mutex.
        return first
