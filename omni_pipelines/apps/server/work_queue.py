"""Counts the requests that the server holds, and awaits their work. The engines decide what runs when."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from omni_pipelines import CallFuture
from omni_pipelines.apps.server.errors import ApiError

T = TypeVar("T")


class Places:
    """Only the event loop calls this."""

    def __init__(self, size: int, when_full: str) -> None:
        self.size = size
        self.admitted = 0
        self._when_full = when_full

    def require_room(self) -> None:
        if self.admitted >= self.size:
            raise ApiError(429, "queue_full", f"{self._when_full} Try again in a moment.")

    @contextmanager
    def place(self) -> Iterator[None]:
        self.require_room()
        self.admitted += 1
        try:
            yield
        finally:
            self.admitted -= 1


class WorkQueue(Places):
    """A request holds a place from before its body is parsed until its work is done."""

    def __init__(self, size: int) -> None:
        super().__init__(size, f"The queue of {size} requests is full.")
        self.closed = threading.Event()  # Downloads and Cosmos3's calls stop on it.
        self._futures: set[CallFuture] = set()
        self._text_cancels: set[threading.Event] = set()

    @property
    def running(self) -> int:
        """A cancelled call counts until it has stopped."""
        return len(self._text_cancels) + sum(future.running() or future.cancelled() for future in self._futures)

    async def result_of(self, future: CallFuture) -> Any:
        """If the caller is cancelled, so is the call. The caller goes on only when it has stopped."""
        self._futures.add(future)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            future.cancel()
            await in_thread(wait, [future])
            raise
        finally:
            self._futures.remove(future)

    async def run_text(self, work: Callable[[threading.Event], T]) -> T:
        """The same for a call of a `TextPipeline`, which blocks. `work` gets its cancel event."""
        if self.closed.is_set():
            raise InterruptedError
        cancel = threading.Event()
        self._text_cancels.add(cancel)
        try:
            return await in_thread(work, cancel, on_cancel=cancel.set)
        finally:
            self._text_cancels.remove(cancel)

    def close(self) -> None:
        """Fails all work that is running or waiting."""
        self.closed.set()
        for cancel in self._text_cancels:
            cancel.set()


async def in_thread(work: Callable[..., T], *arguments: Any, on_cancel: Callable[[], None] = lambda: None) -> T:
    """Unlike `asyncio.to_thread`, a cancelled caller waits for the thread, so it deletes no file that is in use.

    There is no pool, because an idle thread that has run torch slows OpenMP down on all the others.
    """
    thread = ThreadPoolExecutor(1, "omni-server")
    future = asyncio.wrap_future(thread.submit(work, *arguments))
    thread.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        on_cancel()
        await asyncio.gather(future, return_exceptions=True)
        raise


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Cancels the work if the client leaves. The request's body has to have been read."""
    return await until(request.receive(), work)


async def until(left: Awaitable[object], work: Awaitable[T]) -> T:
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(left)
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(working, leaving)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
