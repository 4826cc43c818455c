"""Streams and graphs, and the log of launches and host waits. Work runs at once, but its order is checked."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import torch


@dataclass
class Log:
    launches: Counter = field(default_factory=Counter)  # by operator or kernel
    waits: Counter = field(default_factory=Counter)  # by cause and caller
    waiting_is_an_error: bool = False


LOG = Log()
_ticks = count(1)
_finished = Counter()  # for each stream, the last launch that the host has waited for


class Stream:
    def __init__(self, device=None):
        self.seen = Counter()  # for each stream, the last launch that this one comes after
        self.graph = None  # while it captures

    def wait_stream(self, other):
        self.seen |= other.seen

    def synchronize(self):
        host_waits("synchronize")
        _finished.update(self.seen - _finished)

    def require_after(self, launches):
        for stream, tick in launches.items():
            if tick > max(self.seen[stream], _finished[stream]):
                raise RuntimeError("Two streams use the same memory, and neither waits for the other.")


class _Thread(threading.local):
    stream = Stream()  # All threads start on the one default stream.


_thread = _Thread()
_capturing = set()


def current_stream(device=None):
    return _thread.stream


@contextmanager
def use_stream(stream):
    previous, _thread.stream = _thread.stream, stream
    try:
        yield
    finally:
        _thread.stream = previous


def synchronize_device(device=None):
    if _capturing:
        raise RuntimeError("CUDA error: a device cannot be synchronized while any stream is capturing")
    current_stream().synchronize()


def launch(name, again, reads, writes):
    """Notes one launch. `again` repeats it on the same memory, which is what a graph does."""
    stream = current_stream()
    if stream.graph is not None:
        stream.graph.launches.append(again)
        stream.graph.tensors += [*reads, *writes]
        return
    LOG.launches[name] += 1
    stream.seen[stream] = tick = next(_ticks)
    for tensor in (*reads, *writes):
        stream.require_after(_accesses(tensor, "written"))
    for tensor in writes:
        stream.require_after(_accesses(tensor, "read"))
        _accesses(tensor, "written")[stream] = tick
    for tensor in reads:
        _accesses(tensor, "read")[stream] = tick


def _accesses(tensor, kind):
    return vars(tensor.untyped_storage()).setdefault(kind, {})


def host_waits(cause):
    if current_stream().graph is not None:
        raise RuntimeError(f"CUDA error: {cause} is not permitted when a stream is capturing")
    place = f"{cause} in {_caller()}"
    if LOG.waiting_is_an_error:
        raise RuntimeError(f"called a synchronizing CUDA operation: {place}")
    LOG.waits[place] += 1


def _caller():
    frame = sys._getframe()
    while frame.f_code.co_filename.startswith((str(Path(__file__).parent), *torch.__path__)):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"


class Graph:
    """A replay repeats the captured launches with their addresses and numbers, and runs none of the caller's Python."""

    def __init__(self):
        self.launches, self.tensors = [], []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current_stream() is _Thread.stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _capturing:
            raise RuntimeError("Only one capture may be under way at a time.")
        _capturing.add(self)
        current_stream().graph = self

    def capture_end(self):
        _capturing.remove(self)
        current_stream().graph = None

    def replay(self):
        LOG.launches["graph"] += 1
        with torch.inference_mode():
            for again in self.launches:
                again()
