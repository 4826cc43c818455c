"""Keeps text work across calls, under one memory budget."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_models.cosmos3.inputs import Layers, MediaTables
from omni_pipelines.caches.text_store import ContiguousTextStore, TextKey, TextStore


class BranchState(NamedTuple):
    keys: tuple[TextKey, ...]  # handles into the store
    tables: MediaTables | None


@dataclass
class Session:
    branches: dict[int, BranchState] = field(default_factory=dict)  # by their place in the pass
    pins: int = 0

    @property
    def nbytes(self) -> int:
        return sum(2 * state.tables.rope.cos.nbytes for state in self.branches.values() if state.tables)


class SessionManager:
    """A pipeline's `sessions`. Every call's text K/V goes to one store, where any later call finds it.

    A named session also keeps its RoPE tables, and its texts outlast those that no session holds. Past a limit the
    least recently used go first, but never a session in use.
    """

    def __init__(self, max_bytes: int = 2 * 2**30, max_sessions: int = 256) -> None:
        self._store: TextStore = ContiguousTextStore()
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        self._lock = threading.RLock()
        self.limit(max_bytes=max_bytes, max_sessions=max_sessions)

    def limit(self, *, max_bytes: int | None = None, max_sessions: int | None = None) -> None:
        """`max_bytes=0` keeps nothing. `max_sessions` also bounds the number of texts that no session holds."""
        for name, value in (("max_bytes", max_bytes), ("max_sessions", max_sessions)):
            if value is not None and not value >= 0:
                raise ValueError(f"`{name}` should be 0 or more (got {value!r}).")
        with self._lock:
            self._max_bytes: int = self._max_bytes if max_bytes is None else max_bytes
            self._max_sessions: int = self._max_sessions if max_sessions is None else max_sessions
            self._trim()

    @property
    def nbytes(self) -> int:
        """Text K/V, each text counted once, and RoPE tables."""
        with self._lock:
            return self._store.nbytes + sum(session.nbytes for session in self._sessions.values())

    @property
    def names(self) -> list[str]:
        """From the least recently used to the most."""
        with self._lock:
            return list(self._sessions)

    def release(self, name: str) -> None:
        """Forget a session, if it exists, and free the texts that no other session holds."""
        with self._lock:
            own = _held(self._sessions.pop(name, Session())) - _held(*self._sessions.values())
            self._evict_all_but(set(self._store) - own)

    def clear(self) -> None:
        """Forget everything. Running calls keep what they have."""
        with self._lock:
            self._sessions.clear()
            self._evict_all_but(set())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._max_bytes, self._max_sessions)  # a copy of a pipeline starts cold

    @contextmanager
    def _pinned(self, name: str | None, weights: Hashable) -> Iterator[Session]:
        """A call's session. One without a name holds nothing, so it never pushes a named one out."""
        with self._lock:
            self._evict_all_but({stored for stored in self._store if stored.weights == weights})
            session = Session()
            if name is not None:
                session = self._sessions[name] = self._sessions.pop(name, session)
            session.pins += 1
        try:
            yield session
        finally:
            with self._lock:
                session.pins -= 1
                self._trim()

    def _lookup(self, key: TextKey) -> Layers | None:
        with self._lock:
            return self._store.get(key)

    def _keep(self, session: Session, place: int, state: BranchState, texts: Mapping[TextKey, Layers]) -> None:
        with self._lock:
            session.branches[place] = state
            for key, layers in texts.items():
                self._store.put(key, layers)
            self._trim()

    def _evict_all_but(self, keep: set[TextKey]) -> None:
        while self._store.evict(keep):
            pass

    def _trim(self) -> None:
        while True:
            held = _held(*self._sessions.values())
            too_large = self.nbytes > self._max_bytes
            if (too_large or len(self._store) > len(held) + self._max_sessions) and self._store.evict(held):
                continue
            idle = next((name for name, session in self._sessions.items() if not session.pins), None)
            if idle is None or not (too_large or len(self._sessions) > self._max_sessions):
                return
            del self._sessions[idle]


def _held(*sessions: Session) -> set[TextKey]:
    return {key for session in sessions for state in session.branches.values() for key in state.keys}
