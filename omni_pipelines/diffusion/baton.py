"""Lets the threads of a shared pass do their own small steps one after another."""

import threading

_PATIENCE_SECONDS = 0.05


class Baton:
    """torch releases the GIL in every op. Threads that all run tiny ops therefore switch thousands of times a step.

    That is much slower than running them in turn. The baton only affects speed, so it is taken away from a
    thread that keeps it for long, and nothing breaks if a thread ends without dropping it.
    """

    def __init__(self) -> None:
        self._mutex = threading.RLock()
        self._dropped = threading.Condition(self._mutex)
        self._holder: int | None = None

    def take(self) -> None:
        with self._mutex:
            while (holder := self._holder) is not None:
                if not self._dropped.wait(_PATIENCE_SECONDS) and self._holder == holder:
                    break
            self._holder = threading.get_ident()

    def drop(self) -> None:
        with self._mutex:
            if self._holder == threading.get_ident():
                self._holder = None
                self._dropped.notify()
