"""Reads a file's audio by its timestamps, so that it stays in step with the file's video as it does in a player."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from omni_pipelines.media.read_ffmpeg import VideoFile, open_file, video_streams
from omni_pipelines.spec.errors import ArgumentError, Detail

_JITTER_SECONDS = 0.04  # A smaller gap or overlap is noise in the timestamps, and following it would click.
_PROBED_PACKETS = 64  # A recording may start in the middle of a packet, so its first few may not decode.


class _Passage(NamedTuple):
    """Audio that goes on in one format, without a gap or an overlap."""

    start: float  # in seconds from the start of the result
    format: tuple[Any, ...]


def has_audio_track(path: Path, name: str) -> bool:
    """A track without packets does not count."""
    with _opened(path, name) as file:
        tracks = file.streams.audio
        return bool(tracks) and any(packet.size for packet in file.demux(*tracks))


def read_audio_track(path: Path, rate: int, length: int, name: str) -> np.ndarray:
    """Float32 [2, length] from the first track that decodes. It starts at the first video frame, if there is one.

    Gaps are silent, and where two passages overlap, the later one is heard.
    """
    index = _first_decodable_track(path, name)
    samples = np.zeros((2, length), np.float32)
    with _opened(path, name) as file:
        origins = VideoFile(path, name).clock_origins() if video_streams(file) else None
        timed = _timed(_decoded(file.demux(file.streams[index])), origins)
        for passage, pairs in groupby(_in_passages(timed), key=lambda pair: pair[0]):
            position = round(passage.start * rate)
            if position >= length:
                break
            write_as_stereo((frame for _, frame in pairs), rate, samples, position)
    return samples


def write_as_stereo(frames: Iterable[av.AudioFrame], rate: int, samples: np.ndarray, position: int = 0) -> None:
    """Writes frames of one format into [2, length], from a position that may be negative, until that is full."""
    for block in _resampled(iter(frames), rate):
        visible = block[:, max(0, -position) : samples.shape[1] - position]
        samples[:, max(0, position) :][:, : visible.shape[1]] = visible
        position += block.shape[1]
        if position >= samples.shape[1]:
            return


def _resampled(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[np.ndarray]:
    """Surround audio is mixed down. Mono stays mono, since FFmpeg would lower its level to make it stereo."""
    first = next(frames)
    resampler = av.AudioResampler("fltp", "mono" if first.layout.nb_channels == 1 else "stereo", rate)
    for frame in chain([first], frames, [None]):
        yield from (block.to_ndarray() for block in resampler.resample(frame))


@contextmanager
def _opened(path: Path, name: str) -> Iterator[Any]:
    try:
        with open_file(path) as file:
            yield file
    except av.FFmpegError as error:
        cause = Detail(f" ({error.strerror})")
        raise ArgumentError("`{}`: {} is damaged or in an unknown format{}.", name, path, cause) from None


def _first_decodable_track(path: Path, name: str) -> int:
    with _opened(path, name) as file:
        indexes = [track.index for track in file.streams.audio if track.codec_context is not None]
    for index in indexes:
        with _opened(path, name) as file:
            if _first_frames(file.demux(file.streams[index])):
                return index
    raise ArgumentError("`{}`: {} has no audio that FFmpeg can decode. Convert or remove its audio first.", name, path)


def _first_frames(packets: Iterator[av.Packet]) -> list[Any]:
    for packet in islice(packets, _PROBED_PACKETS):
        with suppress(av.FFmpegError):
            if frames := packet.decode():
                return frames
    return []


def _decoded(packets: Iterator[av.Packet]) -> Iterator[Any]:
    yield from _first_frames(packets)
    for packet in packets:
        yield from packet.decode()


def _timed(frames: Iterable[av.AudioFrame], origins: Iterator[float] | None) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each frame with its start in the result.

    The clock jumps back where two recordings were joined. The audio then follows the video's next origin, or
    without video it goes on from where it ended.
    """
    origin, previous, end = 0.0, float("inf"), 0.0
    for frame in frames:
        start = end
        if frame.time is not None:
            if frame.time < previous - _JITTER_SECONDS:
                origin = frame.time - end if origins is None else next(origins, origin)
            previous = frame.time
            start = frame.time - origin
        end = start + frame.samples / frame.sample_rate
        yield start, frame


def _in_passages(timed: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[tuple[_Passage, av.AudioFrame]]:
    passage, end = _Passage(0.0, ()), 0.0
    for start, frame in timed:
        own_format = (frame.format.name, frame.layout.name, frame.sample_rate)
        if own_format != passage.format or abs(start - end) > _JITTER_SECONDS:
            passage, end = _Passage(start, own_format), start
        end += frame.samples / frame.sample_rate
        yield passage, frame
