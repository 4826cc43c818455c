"""The inputs from which a call takes the size, the rate or the length that it was not given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from omni_pipelines.media.video_reader import VideoReader
from omni_pipelines.spec.errors import ArgumentError, Message

T = TypeVar("T")


@dataclass(frozen=True)
class FollowedInputs:
    """A call has one value of each for all its samples, so asking for one in which the inputs differ is an error."""

    videos: Sequence[VideoReader]
    name: str  # of the argument

    @property
    def fps(self) -> float | None:
        return self._common((video.fps for video in self.videos), "frame rate", Message("`fps`"))

    @property
    def size(self) -> tuple[int, int]:
        return self._common((video.size for video in self.videos), "size", Message("`height` and `width`"))

    @property
    def aspect_ratio(self) -> float:
        ratios = [video.aspect_ratio for video in self.videos]
        self._common((round(ratio, 2) for ratio in ratios), "shape", Message("`aspect_ratio`"))
        return ratios[0]

    def length(self, at_most: int | None = None) -> int:
        return self._common((video.length(at_most) for video in self.videos), "length", Message("`num_frames`"))

    def _common(self, values: Iterable[T], aspect: str, arguments: Message) -> T:
        first, *others = dict.fromkeys(values)
        if others:
            raise ArgumentError(
                "The inputs in `{}` differ in {} ({} and {}). Give {}, or make a call for each.",
                self.name,
                aspect,
                first,
                others[0],
                arguments,
            )
        return first
