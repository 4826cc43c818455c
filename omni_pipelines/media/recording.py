"""A video that grows and branches, with its pixels in a temporary file. Branches share their common frames."""

import math
import tempfile
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


class FrameFile:
    """Frames of one size in an unnamed file, which no other process reads and which is deleted with this object."""

    def __init__(self, height: int, width: int) -> None:
        self.free_slots: list[int] = []
        self._slots = 0
        self._shape = (height, width, 3)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, frame: np.ndarray) -> int:
        with self._lock:
            slot = self.free_slots.pop() if self.free_slots else self._slots
            self._file.seek(slot * frame.nbytes)
            self._file.write(frame.tobytes())
            self._file.flush()  # so that a full disk fails this write and not a later read
            self._slots = max(self._slots, slot + 1)
        return slot

    def read(self, slot: int) -> np.ndarray:
        size = math.prod(self._shape)
        with self._lock:
            self._file.seek(slot * size)
            return np.frombuffer(self._file.read(size), np.uint8).reshape(self._shape)


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Recording:
    """A video's last frame, which leads back to its first. The slot of a frame that no video has any more is reused."""

    file: FrameFile
    slot: int
    earlier: "Recording | None"

    def __del__(self) -> None:
        self.file.free_slots.append(self.slot)

    def last_frame(self) -> np.ndarray:
        return self.file.read(self.slot)

    def frames(self) -> Iterator[np.ndarray]:
        slots = []
        node: Recording | None = self
        while node is not None:
            slots.append(node.slot)
            node = node.earlier
        for slot in reversed(slots):
            yield self.file.read(slot)


def record(earlier: Recording | None, frames: np.ndarray) -> Recording | None:
    """The video that goes on from `earlier`, which stays as it is. `frames` is uint8 [frames, height, width, 3]."""
    file = FrameFile(*frames.shape[1:3]) if earlier is None else earlier.file
    for frame in frames:
        earlier = Recording(file, file.write(frame), earlier)
    return earlier
