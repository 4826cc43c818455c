"""A video as frames at a steady rate, which are decoded only when they are asked for."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, repeat
from typing import NamedTuple

from torch import Tensor

from omni_pipelines.media.arrays import on_white

_MOST_DRIFT = 0.75  # in frames. Less than this is jitter in the timestamps, and repeats or drops no frame.


class Shown(NamedTuple):
    """A frame of a file. `convert` gives it as RGB or RGBA, which a frame that is only counted does not need."""

    convert: Callable[[], Tensor]
    seconds: float | None = None  # for how long a player shows it, if the file says

    def pixels(self) -> Tensor:
        return on_white(self.convert())


class VideoReader(ABC):
    """A file is decoded anew each time it is read, so a long video never has to fit in memory."""

    fps: float | None = None

    @abstractmethod
    def _shown(self) -> Iterable[Shown]:
        """Every frame of the source, from its start."""

    def frames(self) -> Iterator[Tensor]:
        for frame, times in self._steady(self._shown()):
            yield from repeat(frame.pixels(), times)

    def length(self, at_most: int | None = None) -> int:
        count = 0
        for _, times in self._steady(self._shown()):
            count += times
            if at_most is not None and count >= at_most:
                return at_most
        return count

    def first(self, count: int) -> list[Tensor]:
        """Fewer if the video is shorter."""
        return list(islice(self.frames(), count))

    def first_with_alpha(self) -> Tensor:
        return next(iter(self._shown())).convert()

    def last(self, count: int) -> list[Tensor]:
        """Fewer if the video is shorter."""
        return self._last_of(self._shown(), count)

    def at(self, indexes: Sequence[int]) -> Iterator[Tensor]:
        """The frames at these ascending indexes, which may repeat."""
        wanted, end = deque(indexes), 0
        for frame, times in self._steady(self._shown()):
            end += times
            while wanted and wanted[0] < end:
                wanted.popleft()
                yield frame.pixels()
            if not wanted:
                return

    @cached_property
    def size(self) -> tuple[int, int]:
        _, height, width = next(self.frames()).shape
        return height, width

    @property
    def aspect_ratio(self) -> float:
        height, width = self.size
        return width / height

    def _last_of(self, shown: Iterable[Shown], count: int) -> list[Tensor]:
        kept: deque[Shown] = deque(maxlen=count)
        for frame, times in self._steady(shown):
            kept.extend(repeat(frame, min(times, count)))
        return [frame.pixels() for frame in kept]

    def _steady(self, shown: Iterable[Shown]) -> Iterator[tuple[Shown, int]]:
        """Each frame, with the number of times that it is shown at `fps`."""
        drift = 0.0
        for frame in shown:
            times = 1
            if self.fps and frame.seconds is not None:
                drift += frame.seconds * self.fps - 1
            if abs(drift) >= _MOST_DRIFT:
                extra = max(round(drift), -1)
                times += extra
                drift -= extra
            if times:
                yield frame, times


class FramesInMemory(VideoReader):
    def __init__(self, frames: Iterable[Tensor], fps: float | None = None) -> None:
        self._frames = list(frames)
        self.fps = fps

    def _shown(self) -> Iterable[Shown]:
        return (Shown(frame.detach) for frame in self._frames)


def steady_rate(durations: Sequence[float]) -> float | None:
    """The frame rate of frames that are shown for these many seconds each. A held frame counts as several."""
    positive = sorted(duration for duration in durations if duration > 0)
    if not positive:
        return None
    usual = positive[(len(positive) - 1) // 4]  # The shortest may be a glitch, and the median a held frame.
    # A video that was timed by another rate's clock has gaps of up to 1.5 times the usual, and holds no frame.
    count = sum(round(duration / usual) if duration > 1.7 * usual else 1 for duration in positive)
    return count / sum(positive)
