"""Lets any number of calls use a model's weights, or one thread change them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from omni_models.runtime.mapped_files import MappedFiles

_LONG_CALLBACK_SECONDS = 5.0


class WeightsLock:
    """A readers-writer lock. A waiting change goes before new calls, or a busy model would never let it through.

    It is written to survive Ctrl-C. Each hold is a token, which a `finally` drops before it calls any Python function,
    and `with` takes the mutex itself, because a `Condition` would do that in Python code.
    """

    def __init__(self) -> None:
        self.changes = 0  # It rises whenever the weights may have changed, which tells a cache to check them again.
        self.mapped_files: list[MappedFiles] = []  # A write to one of these would change the weights past the lock.
        self._mutex = threading.RLock()
        self._released = threading.Condition(self._mutex)
        self._users: dict[object, int] = {}  # the thread of each hold
        self._changers: dict[object, int] = {}  # the same, in order of arrival. Only the first may go ahead.
        self._callbacks: dict[object, int] = {}  # the thread of each user's callback that is running
        self._overtakers: dict[object, int] = {}  # the thread of each hold that began while a change was waiting
        self._process = os.getpid()
        _prepare_for_forks()

    @property
    def in_use(self) -> bool:
        return bool(self._users)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy of a model has weights of its own.

    @contextmanager
    def using(self, *, has_callback: bool = False) -> Iterator[None]:
        self._notice_a_fork()
        hold, thread = object(), threading.get_ident()
        try:
            with self._mutex:
                is_nested = thread in list(self._users.values()) + list(self._changers.values())
                if not is_nested:
                    self._wait_for_changes(has_callback)
                    if self._changers:
                        self._overtakers[hold] = thread
                self._users[hold] = thread
            self._require_unchanged_files()
            yield
            self._require_unchanged_files()
        finally:
            self._users.pop(hold, None)
            self._overtakers.pop(hold, None)
            with self._mutex:
                self._released.notify_all()

    @contextmanager
    def changing(self) -> Iterator[None]:
        self._notice_a_fork()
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
            self._require_unchanged_files()
            yield
        finally:
            self._changers.pop(hold, None)
            with self._mutex:
                self._released.notify_all()

    @contextmanager
    def calling_back(self) -> Iterator[None]:
        """Marks a call as being in its caller's own code, which may wait for anything."""
        hold = object()
        try:
            with self._mutex:
                self._callbacks[hold] = threading.get_ident()
                self._released.notify_all()
            yield
        finally:
            self._callbacks.pop(hold, None)

    def _wait_for_changes(self, has_callback: bool) -> None:
        """While every running call is in a callback, which may be waiting for the new call, that call goes first.

        Calls with callbacks could let each other in for ever. So one that has overtaken the change lets in another
        only if that began during its current callback, or if the callback takes so long that it is probably waiting.
        """
        may_await_it = self._callbacks.copy()

        def may_be_awaited() -> bool:
            running = self._callbacks.copy()
            users = set(self._users.copy().values())
            one_predates_the_change = bool(users - set(self._overtakers.copy().values()))
            causes = running.keys() if one_predates_the_change or not has_callback else running.keys() & may_await_it
            return bool(causes) and users <= set(running.values())

        while True:
            at_start = self._callbacks.copy()
            if self._released.wait_for(lambda: not self._changers or may_be_awaited(), _LONG_CALLBACK_SECONDS):
                return
            may_await_it = at_start

    def _require_unchanged_files(self) -> None:
        for files in self.mapped_files:
            files.require_unchanged()

    def _notice_a_fork(self) -> None:
        if self._process == os.getpid():
            return
        if self._users or self._changers:  # Their threads do not exist here, and their locks would never be released.
            raise RuntimeError("This process was forked while the model was in use. Start it with 'spawn' instead.")
        self._process = os.getpid()
        self.changes += 1

    def _first_changer(self) -> int:
        first, *_ = list(self._changers.values())  # This copies, since a token can be dropped without the mutex.
        return first


@cache
def _prepare_for_forks() -> None:
    """OpenMP's threads do not survive a fork, and a child would wait for them for ever. DataLoader does the same."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
