"""Admits requests, and runs their work on threads, where the engines let it share forward passes."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal, TypeVar

from starlette.requests import ClientDisconnect, Request

from omni_pipelines.apps.server.errors import ApiError

T = TypeVar("T")
Lane = Literal["small", "large", "text"]


class WorkQueue:
    """Small renders run together, and large ones take turns, for their memory. Only the event loop calls this."""

    def __init__(self, size: int, *, is_serial: bool) -> None:
        """`is_serial` is for an offloaded model, which takes one call at a time."""
        self.size = size
        self.admitted = 0
        self._lanes = {"small": asyncio.Semaphore(8), "large": asyncio.Semaphore(1), "text": asyncio.Semaphore(size)}
        if is_serial:
            self._lanes["small"] = self._lanes["large"]
        self._cancels: set[threading.Event] = set()  # of the calls that are running
        self._idle_threads: list[ThreadPoolExecutor] = []
        self.closed = threading.Event()  # Work outside the lanes, such as a download, stops on it.

    @property
    def running(self) -> int:
        return len(self._cancels)

    def require_room(self) -> None:
        if self.admitted >= self.size:
            raise ApiError(429, "queue_full", f"The queue of {self.size} requests is full. Try again in a moment.")

    @contextmanager
    def place(self) -> Iterator[None]:
        """A request holds one from before its body is parsed until its work is done."""
        self.require_room()
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1

    async def run(self, lane: Lane, work: Callable[[threading.Event], T]) -> T:
        """If the caller is cancelled, so is the work. It keeps its place in the lane until its thread has ended."""
        async with self._lanes[lane]:
            if self.closed.is_set():
                raise InterruptedError
            cancel = threading.Event()
            thread = self._idle_threads.pop() if self._idle_threads else ThreadPoolExecutor(1, "omni-server")
            self._cancels.add(cancel)
            try:
                return await _to_its_end(thread.submit(work, cancel), on_leaving=cancel.set)
            finally:
                self._cancels.remove(cancel)
                self._retire(thread)

    def _retire(self, thread: ThreadPoolExecutor) -> None:
        """One is kept, since a new thread is slow at first. Any more would slow OpenMP down, even while idle."""
        if self._idle_threads:
            thread.shutdown(wait=False)
        else:
            self._idle_threads.append(thread)

    def close(self) -> None:
        """Fails all work that is running or waiting."""
        self.closed.set()
        for cancel in self._cancels:
            cancel.set()


async def in_thread(work: Callable[[], T]) -> T:
    """For short work that would block the event loop."""
    thread = ThreadPoolExecutor(1, "omni-server")
    submitted = thread.submit(work)
    thread.shutdown(wait=False)
    return await _to_its_end(submitted)


async def _to_its_end(submitted: Future[T], on_leaving: Callable[[], None] = lambda: None) -> T:
    """Even if the caller is cancelled, it does not go on to delete files that the thread still uses."""
    future = asyncio.wrap_future(submitted)
    try:
        await asyncio.wait([future])
    finally:
        on_leaving()
        await asyncio.gather(future, return_exceptions=True)
    return future.result()


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The request's body has to have been read."""
    return await until(request.receive(), work)


async def until(left: Awaitable[object], work: Awaitable[T]) -> T:
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(left)
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.gather(working, leaving, return_exceptions=True)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()
