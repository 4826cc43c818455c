"""Reads video files through FFmpeg, as a player shows them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Colorspace, VideoReformatter
from torch import Tensor

from omni_pipelines.media.arrays import frame_of_pixels
from omni_pipelines.media.colour import ColourTags, to_srgb
from omni_pipelines.media.video_reader import Shown, VideoReader, steady_rate
from omni_pipelines.spec.errors import ArgumentError, Detail, Message
from omni_pipelines.spec.limits import require_within

_TIMED_PACKETS = 256  # The frame rate is checked against the timestamps of this many.
_REORDERED_FRAMES = 16  # the most by which a codec stores frames out of order
_UNTAGGED = 2  # FFmpeg's number for a colour matrix that the file does not state
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop a WebM's alpha.
_INDEXED_FORMATS = ("mov", "matroska")  # These state their true duration, and can seek to a key frame.


class VideoFile(VideoReader):
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._subject = Message("`{}`: {}", name, path)
        with self._opened() as (file, stream):
            # An AVI has a fixed rate, and no timestamps but those that FFmpeg makes up.
            is_avi = file.format.name == "avi"
            measured = None if is_avi else _measured_rate(file, stream)
            is_raw_stream = measured is None and not is_avi  # Its `average_rate` is just FFmpeg's default of 25.
            stated = float((stream.guessed_rate if is_raw_stream else stream.average_rate) or 0) or None
        self._has_timestamps = measured is not None
        # Timestamps are rounded, so the stated rate is the more exact one if the two agree.
        agrees = measured is None or (stated is not None and abs(stated / measured - 1) < 0.02)
        self.fps = stated if agrees else measured
        if not self.length(at_most=1):
            raise ArgumentError("{} has no frames, so it may be damaged.", self._subject)

    def last(self, count: int) -> list[Tensor]:
        if self.fps:
            frames = self._last_of(self._shown(last_seconds=(count + 1) / self.fps), count)
            if len(frames) == count:
                return frames
        return super().last(count)

    def clock_origins(self) -> Iterator[float]:
        """The file's time, in seconds, that stands for the start of `frames`. Another follows each jump back."""
        if not (self._has_timestamps and self.fps):
            yield 0.0
            return
        with self._opened() as (file, stream):
            starts = (frame.pts for frame in self._decoded(file, stream) if frame.pts is not None)
            times = (float(start * stream.time_base) for start in starts)
            origin = previous = next(times, 0.0)
            yield origin
            for time in times:
                if time < previous:
                    origin += time - (previous + 1 / self.fps)
                    yield origin
                previous = time

    def _shown(self, last_seconds: float | None = None) -> Iterator[Shown]:
        """With `last_seconds` it starts at a key frame at least that long before the end, if the file can seek."""
        with self._opened() as (file, stream):
            if last_seconds is not None and _is_indexed(file):
                file.seek(max(0, file.duration - round(last_seconds * av.time_base)))
            # PyAV's shared reformatter has threads, for which a forked child would wait for ever.
            convert = partial(self._pixels, VideoReformatter(), float(stream.sample_aspect_ratio or 1))
            previous = None
            for frame in self._decoded(file, stream):
                if previous is not None:
                    seconds = _seconds_between(previous, frame, stream) if self._has_timestamps else None
                    yield Shown(partial(convert, previous), seconds)
                previous = frame
            if previous is not None:
                yield Shown(partial(convert, previous))

    def _decoded(self, file: Any, stream: Any) -> Iterator[av.VideoFrame]:
        decoder = _decoder_of(stream)
        end = 0.0  # of the last packet in any stream, in seconds
        for packet in file.demux():
            if packet.pts is not None and packet.time_base:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise ArgumentError("{} is damaged or cut short, near {:.1f} seconds.", self._subject, end)
                yield frame
        # FFmpeg reports no error for a file that was cut between two packets.
        stated = file.duration / av.time_base if _is_indexed(file) else 0
        if end < stated - max(0.15, 2 / (self.fps or 24)):
            raise ArgumentError("{} is cut short: it ends after {:.1f} of {:.1f} seconds.", self._subject, end, stated)

    def _pixels(self, reformatter: VideoReformatter, pixel_aspect: float, frame: av.VideoFrame) -> Tensor:
        width = max(1, round(frame.width * pixel_aspect))
        require_within("input_pixels", width * frame.height, self._subject)  # A stream may change its size.
        tags = ColourTags(frame.color_primaries, frame.color_trc)
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        eight_bit, sixteen_bit = ("rgba", "rgba64le") if has_alpha else ("rgb24", "rgb48le")
        target = sixteen_bit if tags.needs_conversion else eight_bit
        try:
            rgb = reformatter.reformat(frame, width, format=target, src_colorspace=_assumed_matrix(frame))
        except av.FFmpegError as error:
            cause = Detail(f" ({error})")
            raise ArgumentError("{} has colours that FFmpeg cannot convert{}.", self._subject, cause) from error
        pixels = _upright(rgb.to_ndarray(), frame)
        return frame_of_pixels(to_srgb(pixels, tags) if tags.needs_conversion else pixels, self.name)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            with open_file(self.path) as file:
                yield file, self._video_stream(file)
        except (OSError, av.FFmpegError) as error:
            cause = Detail(f" ({error.strerror or error})")
            raise ArgumentError("{} is damaged, cut short or in an unknown format{}.", self._subject, cause) from error

    def _video_stream(self, file: InputContainer) -> av.VideoStream:
        streams = video_streams(file)
        if not streams or file.format.name == "tty":  # FFmpeg would draw a text file as a terminal does.
            raise ArgumentError("{} has no image.", self._subject)
        stream = streams[0]
        if stream.codec_context is None:
            raise ArgumentError("{} is in a codec that FFmpeg cannot decode.", self._subject)
        pixel_aspect = stream.sample_aspect_ratio or 1
        require_within("input_pixels", int(stream.width * stream.height * pixel_aspect), self._subject)
        return stream


def open_file(path: Path) -> InputContainer:
    # FFmpeg takes a relative path with a colon for a URL. The whitelist keeps a playlist off the network.
    return av.open(path.resolve(), options={"protocol_whitelist": "file"}, metadata_errors="replace")


def video_streams(file: InputContainer) -> list[av.VideoStream]:
    """Cover art is left out."""
    return [stream for stream in file.streams.video if av.stream.Disposition.attached_pic not in stream.disposition]


def _is_indexed(file: InputContainer) -> bool:
    return bool(file.duration) and file.format.name.startswith(_INDEXED_FORMATS)


def _decoder_of(stream: Any) -> Any:
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS:
        return av.CodecContext.create(_ALPHA_DECODERS[stream.codec_context.name], "r")
    return stream.codec_context


def _measured_rate(file: Any, stream: Any) -> float | None:
    """From the first timestamps, which needs no decoding. A header may lack the rate, or average over held frames."""
    packets = islice(file.demux(stream), _TIMED_PACKETS)
    starts = sorted(float(packet.pts * stream.time_base) for packet in packets if packet.pts is not None)
    if len(starts) == _TIMED_PACKETS:
        del starts[-_REORDERED_FRAMES:]  # Frames between these may not have been read yet.
    return steady_rate([later - earlier for earlier, later in pairwise(starts)])


def _seconds_between(earlier: av.VideoFrame, later: av.VideoFrame, stream: Any) -> float | None:
    if earlier.pts is None or later.pts is None or later.pts <= earlier.pts:
        return None
    return float((later.pts - earlier.pts) * stream.time_base)


def _assumed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Players take an untagged HD frame for BT.709, whereas FFmpeg takes every untagged frame for BT.601."""
    is_hd = frame.width >= 1280 or frame.height > 576
    return Colorspace.ITU709 if frame.colorspace == _UNTAGGED and is_hd and not frame.format.is_rgb else None


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Applies the display matrix, which takes the pixel at (x, y) to (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    a, b, _, c, d, *_ = np.frombuffer(matrix, np.int32).tolist()
    across, down = a, d
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        across, down = c, b
    if across < 0:
        pixels = pixels[:, ::-1]
    if down < 0:
        pixels = pixels[::-1]
    return pixels
