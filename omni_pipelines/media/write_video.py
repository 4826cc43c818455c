"""Videos to files. An MP4 is encoded as its frames arrive; GIF and WebP are held until the end."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from PIL import Image

from omni_pipelines.media.files import replacing
from omni_pipelines.media.write_image import exif_with
from omni_pipelines.spec.files import check_video_format, holds_audio
from omni_pipelines.spec.inputs import USUAL_SAMPLE_RATE

AddFrames = Callable[[np.ndarray], None]  # takes uint8 [frames, height, width, 3]
_BT709 = 1  # FFmpeg's number for this matrix and these primaries
_SRGB_TRANSFER = 13
_LONGEST_SIDES = {".mp4": 16_384, ".webp": 16_383, ".gif": 65_535}


class Audio(NamedTuple):
    samples: np.ndarray  # float32 [channels, samples] in -1..1
    rate: int


def frame_rate(fps: float) -> Fraction:
    """The rate as a fraction. NTSC rates become exact: 29.97 gives 30000/1001."""
    ntsc = Fraction(round(fps * 1.001) * 1000, 1001)
    is_whole = fps == round(fps)
    is_near_ntsc = ntsc != 0 and abs(ntsc - fps) < 0.005
    if is_near_ntsc and not is_whole:
        return ntsc
    return Fraction(fps).limit_denominator(10000)


@contextmanager
def video_writer(path: Path, fps: float, audio: Audio | None, metadata: str | None) -> Iterator[AddFrames]:
    """`metadata` goes in the comment of an MP4 or GIF, and in the EXIF image description of a WebP."""
    suffix = check_video_format(path, fps)
    if audio is not None and not holds_audio(path):
        warnings.warn(f"{path.name} cannot hold the video's audio. Save it as .mp4 to keep that.", stacklevel=2)
    with replacing(path) as partial:
        writer = _mp4(partial, fps, audio, metadata) if suffix == ".mp4" else _animation(partial, fps, metadata)
        with writer as add:
            sizes: list[str] = []  # of the frames so far

            def checked_add(frames: np.ndarray) -> None:
                sizes.append(_checked_size(frames, suffix))
                if sizes[-1] != sizes[0]:
                    raise ValueError(f"The frames of a video should have one size (got {sizes[0]} and {sizes[-1]}).")
                add(frames)

            yield checked_add
            if not sizes:
                raise ValueError("A video should have at least one frame.")


def _checked_size(frames: np.ndarray, suffix: str) -> str:
    if frames.ndim != 4 or frames.shape[3] != 3:
        raise ValueError(f"The frames of a video should be RGB (got the shape {list(frames.shape[1:])}).")
    _, height, width, _ = frames.shape
    longest = _LONGEST_SIDES[suffix]
    if not (0 < height <= longest and 0 < width <= longest):
        raise ValueError(f"A {suffix} file takes sides of 1 to {longest:,} pixels, and a frame is {width}x{height}.")
    return f"{width}x{height}"


@contextmanager
def _mp4(path: Path, fps: float, audio: Audio | None, metadata: str | None) -> Iterator[AddFrames]:
    reformatter = VideoReformatter()  # PyAV's shared one has threads, for which a forked child would wait for ever.
    # FFmpeg takes a relative path with a colon for a URL.
    with av.open(path.resolve(), "w", "mp4", options={"movflags": "+faststart"}) as file:
        if metadata:
            file.metadata["comment"] = metadata
        # Without "cpu-independent", x264 can encode the same frames differently from run to run.
        video = file.add_stream(
            "libx264", rate=frame_rate(fps), options={"crf": "17", "x264-params": "cpu-independent=1"}
        )
        video.pix_fmt = "yuv420p"
        # Without colour tags, browsers guess the colour space from the frame size.
        video.codec_context.colorspace = _BT709
        video.codec_context.color_primaries = _BT709
        video.codec_context.color_trc = _SRGB_TRANSFER
        layout = "mono" if audio and len(audio.samples) == 1 else "stereo"
        stream = None
        if audio:
            is_known_rate = audio.rate in (av.Codec("aac", "w").audio_rates or ())
            rate = audio.rate if is_known_rate else USUAL_SAMPLE_RATE  # The encoder resamples.
            stream = file.add_stream("aac", rate=rate, layout=layout, bit_rate=256_000)
        written = 0

        def add(frames: np.ndarray) -> None:
            nonlocal written
            # The 4:2:0 H.264 that every player knows has no odd sizes, so the last row or column is repeated.
            _, height, width, _ = frames.shape
            frames = np.pad(frames, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], "edge")
            if not written:
                video.height, video.width = frames.shape[1:3]
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame = reformatter.reformat(
                    frame, format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
                )
                frame.pts = written
                written += 1
                file.mux(video.encode(frame))

        yield add
        file.mux(video.encode())
        if audio and stream:
            # Cut or pad the audio to the length of the video.
            length = round(written / frame_rate(fps) * audio.rate)
            padding = max(0, length - audio.samples.shape[1])
            samples = np.pad(audio.samples[:, :length], [(0, 0), (0, padding)])
            track = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", layout)
            track.sample_rate = audio.rate
            track.pts = 0
            file.mux([*stream.encode(track), *stream.encode()])


@contextmanager
def _animation(path: Path, fps: float, metadata: str | None) -> Iterator[AddFrames]:
    is_gif = path.suffix.lower() == ".gif"
    images: list[Image.Image] = []
    yield lambda frames: images.extend(map(Image.fromarray, frames))
    # Delays are whole ticks. Rounding each frame's start, not its delay, keeps the video's length true.
    tick = 10 if is_gif else 1  # milliseconds
    starts = [tick * round(1000 * index / fps / tick) for index in range(len(images) + 1)]
    options: dict[str, Any] = {} if is_gif else {"quality": 90}
    if metadata and is_gif:
        options["comment"] = metadata
    elif metadata:
        options["exif"] = exif_with(metadata)
    delays = [end - start for start, end in pairwise(starts)]
    images[0].save(path, save_all=True, append_images=images[1:], duration=delays, loop=0, **options)
