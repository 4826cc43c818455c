"""Caches text K/V and RoPE tables across calls, under one memory budget."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from omni_models.cosmos3.inputs import Layers, MediaTables, Text
from omni_pipelines.kv.manager import BlockTable
from omni_pipelines.kv.text_store import TextStore
from omni_pipelines.spec.errors import ArgumentError

MAX_BYTES = 2 * 2**30  # by default


class TextOrigin(NamedTuple):
    """What computed a text's K/V."""

    weights: Hashable  # The store holds the texts of one set of weights, and is emptied when they change.
    salt: Hashable  # The call's own salt and adapters. Texts with different salts are kept side by side.


class BranchState(NamedTuple):
    handles: list[BlockTable]  # into the store
    tables: MediaTables | None


@dataclass
class Session:
    branches: dict[int, BranchState] = field(default_factory=dict)  # by their index in the call
    pins: int = 0

    @property
    def nbytes(self) -> int:
        return sum(2 * state.tables.rope.cos.nbytes for state in self.branches.values() if state.tables)


class SessionManager:
    """A pipeline's `sessions`. Every call's text K/V goes to one store, where later calls reuse it or a prefix of it.

    A named session also keeps its RoPE tables, and its texts are evicted after those that no session holds. Over a
    limit, the least recently used sessions are evicted first, but never one that is in use.
    """

    def __init__(self, max_bytes: int = MAX_BYTES, max_sessions: int = 256, max_tokens: int = 2**14) -> None:
        self._store = TextStore()
        self._weights: Hashable = None
        self._sessions: OrderedDict[str, Session] = OrderedDict()
        self._lock = threading.RLock()
        self._limits: dict[str, int] = {}
        self.limit(max_bytes=max_bytes, max_sessions=max_sessions, max_tokens=max_tokens)

    def limit(
        self, *, max_bytes: int | None = None, max_sessions: int | None = None, max_tokens: int | None = None
    ) -> None:
        """Change the limits, which are 2 GiB, 256 sessions and 16,384 tokens by default. `max_bytes=0` keeps nothing.

        Memory is taken as it is needed, up to half of what was free on the model's device. A shared prefix of under 32
        tokens is not reused.
        """
        limits = {"max_bytes": max_bytes, "max_sessions": max_sessions, "max_tokens": max_tokens}
        given = {name: value for name, value in limits.items() if value is not None}
        for name, value in given.items():
            if not value >= 0:
                raise ArgumentError("`{}` should be 0 or more (got {!r}).", name, value)
        with self._changing():
            self._limits |= given
            self._store.limit(self._limits["max_bytes"], self._limits["max_tokens"])
            self._trim()

    @property
    def nbytes(self) -> int:
        """The size of the RoPE tables and of the text K/V pages, which texts with a common prefix share."""
        with self._lock:
            return self._store.nbytes + sum(session.nbytes for session in self._sessions.values())

    @property
    def max_bytes(self) -> int:
        return self._limits["max_bytes"]

    @property
    def names(self) -> list[str]:
        """From the least recently used to the most."""
        with self._lock:
            return list(self._sessions)

    def release(self, name: str) -> None:
        """Forget a session, if it exists, and free the texts that no other session holds."""
        with self._changing():
            self._close(name, forget=True)

    def clear(self) -> None:
        """Forget everything. Running calls keep what they have."""
        with self._lock:
            self._sessions.clear()
            self._store.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._limits.values())  # a copy of a pipeline starts cold

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Takes the lock, and clears the cache on any error: Ctrl-C or OOM may leave the bookkeeping inconsistent."""
        with self._lock:
            try:
                yield
            except BaseException:
                self.clear()
                raise

    @contextmanager
    def _pinned(self, name: str | None, origin: TextOrigin) -> Iterator[Session]:
        """Pins a call's session. An unnamed one holds nothing, so it never evicts a named one."""
        with self._changing():
            if origin.weights != self._weights:
                self._store.clear()
                self._weights = origin.weights
                for session in self._sessions.values():
                    session.branches.clear()
            session = Session()
            if name is not None:
                session = self._sessions.pop(name, session)
                self._sessions[name] = session  # now the most recently used
            session.pins += 1
        try:
            yield session
        finally:
            with self._changing():
                session.pins -= 1
                self._trim()

    def _lookup(self, origin: TextOrigin, text: Text) -> Layers | None:
        with self._lock:
            if origin.weights != self._weights:
                return None
            return self._store.get(text, origin.salt)

    def _keep(
        self, origin: TextOrigin, session: Session, index: int, texts: Mapping[Text, Layers], tables: MediaTables | None
    ) -> None:
        with self._changing():
            if origin.weights != self._weights:  # Another call has come since, under another autocast state.
                return
            held = any(session is open_one for open_one in self._sessions.values())
            old = session.branches.pop(index, None)
            if old is not None:
                self._store.release(old.handles)
            handles = [self._store.put(text, origin.salt, layers, hold=held) for text, layers in texts.items()]
            session.branches[index] = BranchState(list(filter(None, handles)), tables)
            self._trim()

    def _close(self, name: str, *, forget: bool = False) -> None:
        session = self._sessions.pop(name, None)
        if session is None:
            return
        for state in session.branches.values():
            self._store.release(state.handles, forget=forget)

    def _trim(self) -> None:
        """Evict unheld pages, and then idle sessions, until the limits are met or nothing more can be evicted."""
        while True:
            too_large = self.nbytes > self._limits["max_bytes"]
            if too_large and self._store.evict():
                continue
            too_many = len(self._sessions) > self._limits["max_sessions"]
            idle = next((name for name, session in self._sessions.items() if not session.pins), None)
            if idle is None or not (too_large or too_many):
                return
            self._close(idle)
