"""Reads pictures and clips as RGB frames, from files, PIL images, arrays and tensors.

A frame is [3, height, width] from 0 to 255. It is uint8, or float32 if the source had more precision.
Transparent pixels are blended onto white.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image, ImageOps, ImageSequence
from torch import Tensor

from omni_pipelines.spec.files import STILL_SUFFIXES, is_path, is_picture
from omni_pipelines.spec.limits import require_within

_PILLOW_CLIP_SUFFIXES = (".gif", ".webp", ".apng", *STILL_SUFFIXES)


@dataclass(frozen=True)
class Clip:
    """A file is decoded anew on each pass, so a long clip never has to fit in memory."""

    frames: Callable[[], Iterator[Tensor]]
    count: Callable[[], int]
    fps: float | None = None

    @classmethod
    def of(cls, frames: Any) -> "Clip":
        return cls(frames.__iter__, frames.__len__)

    @cached_property
    def length(self) -> int:
        return self.count()

    @property
    def size(self) -> tuple[int, int]:
        _, height, width = next(self.frames()).shape
        return height, width


def read_image(source: Any, name: str = "image") -> Tensor:
    """A path, a PIL image, or an array or tensor. `name` is the argument, for errors."""
    if is_path(source):
        with _reading(source, name) as path, Image.open(path) as image:
            return _from_pillow(image)
    if isinstance(source, Image.Image):
        try:
            return _from_pillow(source)
        except OSError as error:  # Pillow reads a file's pixels only now
            raise ValueError(f"`{name}` is damaged: {error}") from error
    frames = _from_array(source, name, one_frame=getattr(source, "ndim", 0) != 4)
    if len(frames) != 1:
        raise ValueError(f"`{name}` should be one picture (got {len(frames)}). For a batch, pass a list.")
    return frames[0]


def read_video(source: Any, name: str = "video") -> Clip:
    """A path, a list of pictures, or an array or tensor of frames."""
    if is_path(source):
        if Path(source).suffix.lower() in _PILLOW_CLIP_SUFFIXES:
            return _open_animation(source, name)
        return _open_video(source, name)
    if _is_single_picture(source):
        raise ValueError(f"`{name}` should be a path, a list of frames or an array of them (got one picture).")
    frames: Any
    if not isinstance(source, list | tuple):
        is_batch_of_one = np.shape(source)[:-4] == (1,)
        frames = _from_array(source[0] if is_batch_of_one else source, name, one_frame=False)
    elif not source:
        raise ValueError(f"`{name}` should have at least one frame.")
    elif all(isinstance(frame, np.ndarray | Tensor) and frame.shape == source[0].shape for frame in source):
        # Convert the frames together, because the value range cannot be told from one dark frame.
        stacked = torch.stack(list(source)) if isinstance(source[0], Tensor) else np.stack(source)
        frames = _from_array(stacked, name, one_frame=False)
    else:
        frames = [read_image(frame, name) for frame in source]
    return Clip.of(frames)


def _is_single_picture(source: Any) -> bool:
    if isinstance(source, Image.Image):
        return True
    if not is_picture(source):
        return False
    is_grey = source.ndim == 2
    is_rgb = 3 in source.shape[::2]  # channels first or last
    return is_grey or is_rgb


@contextmanager
def _reading(source: Any, name: str) -> Iterator[Path]:
    path = Path(source).expanduser()
    if not path.is_file():
        hint = " Download a URL first, with diffusers' load_image or load_video." if "://" in str(source) else ""
        raise FileNotFoundError(f"`{name}`: there is no file {str(source)!r}.{hint}")
    try:
        yield path
    except (OSError, av.FFmpegError, Image.DecompressionBombError) as error:
        raise ValueError(f"`{name}`: {path} is damaged or in an unknown format ({error}).") from error


def _open_animation(source: Any, name: str) -> Clip:
    def frames() -> Iterator[Tensor]:
        with _reading(source, name) as path, Image.open(path) as image:
            yield from map(_from_pillow, ImageSequence.Iterator(image))

    with _reading(source, name) as path, Image.open(path) as image:
        delays = [frame.copy().info.get("duration", 0) for frame in ImageSequence.Iterator(image)]
    milliseconds = sum(delays)
    fps = 1000 * len(delays) / milliseconds if milliseconds else None
    return Clip(frames, delays.__len__, fps)


def _open_video(source: Any, name: str) -> Clip:
    @contextmanager
    def opened() -> Iterator[tuple[Any, Any]]:
        # Local files only: a playlist could otherwise send FFmpeg to the network.
        with _reading(source, name) as path, av.open(path.resolve(), options={"protocol_whitelist": "file"}) as file:
            if not file.streams.video:
                raise ValueError(f"`{name}`: {path} has no picture.")
            stream = file.streams.video[0]
            if stream.codec_context is None:
                raise ValueError(f"`{name}`: {path} is in a codec that FFmpeg cannot decode.")
            pixel_aspect = stream.sample_aspect_ratio or 1
            require_within("input_pixels", int(stream.width * stream.height * pixel_aspect), path)
            yield file, stream

    def frames() -> Iterator[Tensor]:
        with opened() as (file, stream):
            for frame in file.decode(stream):
                width = round(frame.width * (stream.sample_aspect_ratio or 1))  # some pixels are not square
                quarter_turns = round(frame.rotation / 90)
                pixels = np.rot90(frame.to_ndarray(format="rgb24", width=width), quarter_turns)
                yield torch.from_numpy(pixels.copy()).permute(2, 0, 1)

    def count() -> int:
        with opened() as (file, stream):
            return sum(1 for _ in file.decode(stream))  # a header may lack the count, or have it wrong

    with opened() as (file, stream):
        if next(file.decode(stream), None) is None:
            raise ValueError(f"`{name}`: {source} has no frames.")
        fps = float(stream.average_rate) if stream.average_rate else None
        return Clip(frames, count, fps)


def _from_pillow(image: Image.Image) -> Tensor:
    require_within("input_pixels", image.width * image.height)  # known from the header, before any is decoded
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white
        pixels = np.asarray(image).astype(np.uint16)
    elif image.mode == "F":
        pixels = np.asarray(image)
    else:
        mode = "RGBA" if image.has_transparency_data else "RGB"
        pixels = np.asarray(image.convert(mode))
    return _from_array(pixels, "image", one_frame=True)[0]


def _from_array(source: Any, name: str, *, one_frame: bool) -> Tensor:
    """Returns [frames, 3, height, width].

    Arrays are read as channels-last and tensors as channels-first, unless only the other layout fits the shape.
    """
    if not isinstance(source, np.ndarray | Tensor):
        raise ValueError(f"`{name}` should be a path, PIL images, an array or a tensor (got {type(source).__name__}).")
    if isinstance(source, Tensor):
        frames = source.detach().cpu()
    else:
        native_dtype = source.dtype.newbyteorder("=")
        frames = torch.from_numpy(source.astype(native_dtype))
    if one_frame:
        frames = frames[None]
    if frames.ndim == 3:  # grey, without a channel axis
        frames = frames[:, None]
    elif frames.ndim == 4:
        fits_channels_last = frames.shape[-1] <= 4
        fits_channels_first = frames.shape[1] <= 4
        if fits_channels_last and (isinstance(source, np.ndarray) or not fits_channels_first):
            frames = frames.permute(0, 3, 1, 2)
    if frames.ndim != 4 or frames.shape[1] > 4 or not frames.numel():
        raise ValueError(f"`{name}` should hold grey, RGB or RGBA pixels (got the shape {list(source.shape)}).")

    has_alpha = frames.shape[1] in (2, 4)
    if has_alpha:
        colour = _scaled(frames[:, :-1], name)
        alpha = _scaled(frames[:, -1:], name) / 255
        is_opaque = alpha.min() == 1
        frames = colour if is_opaque else colour * alpha + 255 * (1 - alpha)
    else:
        frames = _scaled(frames, name)
    return frames.expand(-1, 3, -1, -1)


def _scaled(values: Tensor, name: str) -> Tensor:
    """Scales to 0..255. The source's range is inferred from its dtype and its extreme values."""
    if values.dtype == torch.uint8:
        return values
    if values.dtype == torch.uint16:
        return values.float() / 257
    fractional = values.is_floating_point() or values.dtype == torch.bool
    values = values.float()
    low, high = map(float, values.aminmax())
    if fractional and low >= -1.5 and high <= 1.5:  # filters overshoot a little, so the ends are not exact
        if low < -0.25:  # from -1 to 1
            return ((values + 1) * 127.5).clamp(0, 255)
        if low < -0.1:
            warnings.warn(f"`{name}` goes down to {low:.2f}, and is read as running from 0 to 1.", stacklevel=2)
        return (values * 255).clamp(0, 255)
    if low >= -8 and high <= 263:
        return values.clamp(0, 255)
    raise ValueError(f"`{name}` should run from 0 to 1, -1 to 1 or 0 to 255 (got {low:g} to {high:g}).")
