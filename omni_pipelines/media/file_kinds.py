"""What a file's header says about it: whether it holds an image or a video, and which library reads it."""

import struct
from pathlib import Path
from typing import Any

from PIL import Image

from omni_pipelines.spec.files import is_path
from omni_pipelines.spec.inputs import is_image_in_memory

# Pillow's decoders report damage with any of these.
PILLOW_ERRORS = (OSError, EOFError, IndexError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error)
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")  # Further frames in a JPEG, TIFF or HEIC are previews or pages.
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def open_image(path: Path) -> Image.Image:
    if _brand(path) in _HEIC_BRANDS:  # FFmpeg decodes HEIC too, but gives only one of a phone photo's many tiles.
        import pillow_heif

        pillow_heif.register_heif_opener()
    return Image.open(path)


def _brand(path: Path) -> bytes:
    """What a file in the MP4 family, as HEIC and AVIF are, says that it holds."""
    with path.open("rb") as file:
        return file.read(12)[8:]


def is_for_pillow(path: Path) -> bool:
    """False for a file that is FFmpeg's to read, or to refuse."""
    try:
        with open_image(path) as image:
            return image.format != "MPEG" and not _is_motion_jpeg(image, path)  # Pillow only recognises MPEG.
    except Image.UnidentifiedImageError:
        return _brand(path) in (*_HEIC_BRANDS, b"avif", b"avis")  # a damaged one, of which FFmpeg might read a part
    except (*PILLOW_ERRORS, Image.DecompressionBombError):
        return True  # Reading it names the fault.


def _is_motion_jpeg(image: Image.Image, path: Path) -> bool:
    """Such a stream starts exactly as a JPEG does, so this is the one case where only the suffix can tell."""
    return image.format == "JPEG" and path.suffix.lower() in (".mjpeg", ".mjpg")


def is_image(source: Any) -> bool:
    return is_still(Path(source).expanduser()) if is_path(source) else is_image_in_memory(source)


def group_frame_files(video: Any) -> Any:
    """A list of image files is one video, which only their content shows. This wraps it as a list of that video."""
    is_list_of_files = isinstance(video, list | tuple) and len(video) > 0 and is_path(video[0])
    return [video] if is_list_of_files and is_image(video[0]) else video


def is_still(path: Path) -> bool:
    return path.is_file() and is_for_pillow(path) and not is_animation(path)


def is_animation(path: Path) -> bool:
    try:
        with open_image(path) as image:
            return image.format in _ANIMATED_FORMATS and getattr(image, "is_animated", False)
    except (*PILLOW_ERRORS, Image.DecompressionBombError):
        return False  # Reading it names the fault.
