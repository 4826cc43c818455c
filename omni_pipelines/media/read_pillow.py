"""Reads images, and animations such as GIF, through Pillow."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms
from torch import Tensor

from omni_pipelines.media.arrays import frame_of_pixels
from omni_pipelines.media.colour import ColourTags, to_srgb
from omni_pipelines.media.file_kinds import PILLOW_ERRORS, open_image
from omni_pipelines.media.video_reader import Shown, VideoReader, steady_rate
from omni_pipelines.spec.errors import ArgumentError, Detail, Message
from omni_pipelines.spec.limits import require_within

_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow does not report these tags. They are in the `colr` box of HEIC and AVIF, and in the `cICP` chunk of PNG.
_COLOUR_TAGS = re.compile(rb"colrnclx\0(.)\0(.)|\0\0\0\x04cICP(.)(.)", re.DOTALL)
_HEADER_BYTES = 2**14
_TIMED_FRAMES = 48  # An animation's frame rate is taken from the delays of this many.
_BROWSER_DELAY = 100  # milliseconds, for a frame that asks for next to none
_PHOTO_FORMATS = ("MPO", "HEIF")  # A camera's JPEG or HEIC may hold further images, such as a preview or a gain map.


def read_image_file(path: Path, name: str) -> Tensor:
    subject = Message("`{}`: {}", name, path)
    with _opened(path, subject) as image:
        return _from_pillow(image, name, subject, _colour_tags(path))


def read_opened_image(image: Image.Image, name: str) -> Tensor:
    """If it comes straight from `Image.open`, its file may have colour tags."""
    path = Path(getattr(image, "filename", "") or ".")
    return _from_pillow(image, name, Message("`{}`", name), _colour_tags(path) if path.is_file() else None)


def _from_pillow(image: Image.Image, name: str, subject: Message, tags: ColourTags | None) -> Tensor:
    require_within("input_pixels", image.width * image.height, subject)  # known before any pixel is decoded
    with _named_as_damaged(subject):
        image.load()
    image = _upright(image, subject)

    if image.mode.startswith("I"):  # `convert` would clip these to white.
        grey = _deep_grey(image, subject)
        alpha = np.where(grey == image.info.get("transparency"), 0, np.iinfo(grey.dtype).max)
        return frame_of_pixels(np.dstack([grey, alpha.astype(grey.dtype)]), name)
    if image.mode == "F":
        return frame_of_pixels(np.asarray(image), name)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    profile = image.info.get("icc_profile")
    if tags is not None and tags.needs_conversion and (tags.is_hdr or not profile):
        return frame_of_pixels(to_srgb(np.asarray(image.convert(mode)), tags), name)
    if profile:
        image = _with_profile_applied(image, profile, mode, subject)
    return frame_of_pixels(np.asarray(image.convert(mode)), name)


class Animation(VideoReader):
    """GIF, WebP, PNG or AVIF. A still image is a video of one frame."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self._tags = _colour_tags(path)
        delays = [frame.seconds for frame in islice(self._shown(), _TIMED_FRAMES) if frame.seconds]
        self.fps = _rate_of_delays(delays)

    def _shown(self) -> Iterator[Shown]:
        subject = Message("`{}`: {}", self.name, self.path)
        with _opened(self.path, subject) as image:
            if image.format in _PHOTO_FORMATS:
                yield Shown(partial(read_image_file, self.path, self.name))
                return
            has_cover = bool(image.info.get("default_image"))  # A PNG may have one, for viewers that cannot animate.
            for index in count(int(has_cover)):
                with _named_as_damaged(subject):
                    if not _seek(image, index):
                        break
                    frame = image.copy()
                yield Shown(partial(_from_pillow, frame, self.name, subject, self._tags), _delay(image))
            if image.format == "GIF" and not _reaches_gif_trailer(self.path.read_bytes()):
                raise ArgumentError(
                    "{} is cut short: it lacks the end of a GIF. If it is whole, save it again.", subject
                )


def _reaches_gif_trailer(data: bytes) -> bool:
    """Walks the file's blocks, because Pillow reports no error for a GIF that was cut between two frames."""
    file = io.BytesIO(data)
    _skip_palette(file, flags=file.read(13)[10:11])
    while (kind := file.read(1)) not in (b"", b";"):
        if kind == b",":  # a frame
            _skip_palette(file, flags=file.read(9)[8:])
        if kind in b",!":  # Frames and extensions have one more byte, and then pieces that start with their size.
            file.read(1)
            while size := int.from_bytes(file.read(1)):
                file.read(size)
    return kind == b";"


def _skip_palette(file: io.BytesIO, flags: bytes) -> None:
    bits = int.from_bytes(flags)
    if bits & 0x80:
        file.read(3 * 2 ** ((bits & 7) + 1))


def _seek(image: Image.Image, index: int) -> bool:
    try:
        image.seek(index)
    except EOFError:
        if index < getattr(image, "n_frames", 1):
            raise
        return False
    return True


def _delay(image: Image.Image) -> float | None:
    """In seconds. It is None for the pages of a TIFF, say."""
    if "duration" not in image.info and image.format != "GIF":
        return None
    milliseconds = image.info.get("duration", 0)
    is_too_short = not milliseconds or (image.format == "GIF" and milliseconds <= 10)
    return (_BROWSER_DELAY if is_too_short else milliseconds) / 1000


def _rate_of_delays(delays: list[float]) -> float | None:
    """A GIF counts in hundredths of a second, so a whole rate such as 24 shows only up to that rounding."""
    rate = steady_rate(delays) if len(delays) > 1 else None
    if rate is None or round(rate) == 0:
        return rate
    seconds = sum(delays)
    seconds_at_whole_rate = seconds * rate / round(rate)
    return float(round(rate)) if abs(seconds_at_whole_rate - seconds) <= 0.0051 else rate


@contextmanager
def _opened(path: Path, subject: Message) -> Iterator[Image.Image]:
    try:
        with _named_as_damaged(subject):
            image = open_image(path)
    except Image.DecompressionBombError as error:
        raise ArgumentError("{} is too large. {}", subject, error) from None
    with image:
        require_within("input_pixels", image.width * image.height, subject)
        yield image


@contextmanager
def _named_as_damaged(subject: Message) -> Iterator[None]:
    try:
        yield
    except PILLOW_ERRORS as error:
        raise ArgumentError("{} is damaged or cut short{}.", subject, Detail(f" ({error})")) from error


def _colour_tags(path: Path) -> ColourTags | None:
    with path.open("rb") as file:
        found = _COLOUR_TAGS.search(file.read(_HEADER_BYTES))
    if found is None:
        return None
    primaries, transfer = (ord(code) for code in found.groups() if code is not None)
    return ColourTags(primaries, transfer)


def _upright(image: Image.Image, subject: Message) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the EXIF data, which fails on a malformed tag of no interest here."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        warnings.warn(f"{subject} has damaged EXIF data, so it may not be upright.", stacklevel=2)
        return image
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def _deep_grey(image: Image.Image, subject: Message) -> np.ndarray:
    """32-bit integers state no range, so they are read as 8-bit or 16-bit values, whichever holds them."""
    pixels = np.asarray(image)
    if image.mode != "I":
        return pixels.astype(np.uint16)
    low, high = pixels.min(), pixels.max()
    if low < 0 or high > 65535:
        raise ArgumentError("{} has 32-bit values from {} to {}. Scale them to 8 or 16 bits.", subject, low, high)
    is_16_bit = high > 255 or image.format == "PPM"  # Pillow widens a 16-bit PGM to 32 bits.
    return pixels.astype(np.uint16 if is_16_bit else np.uint8)


def _with_profile_applied(image: Image.Image, profile: bytes, mode: str, subject: Message) -> Image.Image:
    """Converts to sRGB. A grey image is left alone, because its values may be data, such as depth."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        space = source.profile.xcolor_space.strip()
        is_srgb = "sRGB" in (source.profile.profile_description or "")
        if space == "CMYK" and image.mode == "CMYK":
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        if space == "RGB" and not is_srgb and image.mode not in ("L", "LA", "1", "CMYK"):
            return ImageCms.profileToProfile(image.convert(mode), source, ImageCms.createProfile("sRGB")) or image
    except (OSError, ImageCms.PyCMSError):
        warnings.warn(f"{subject} has a damaged ICC profile, so it is read as sRGB.", stacklevel=2)
    return image
