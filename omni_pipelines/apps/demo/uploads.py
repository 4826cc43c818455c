"""Reads what visitors upload with the package's own readers. Messages name no path of the server."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from torch import Tensor

from omni_pipelines.media.metadata import read_metadata
from omni_pipelines.media.read import read_image

T = TypeVar("T")


def read_upload(data: bytes) -> Tensor:
    """[3, height, width], from 0 to 255."""
    return _read(read_image, data)


def first_frame(data: bytes) -> Tensor:
    """[3, height, width], as uint8 or from 0 to 1."""
    frame = read_upload(data)
    return frame / 255 if frame.is_floating_point() else frame


def saved_record(data: bytes) -> dict[str, Any]:
    return _read(read_metadata, data)


def _read(reader: Callable[[Path], T], data: bytes) -> T:
    with TemporaryDirectory() as folder:
        path = Path(folder, "upload")
        path.write_bytes(data)
        try:
            return reader(path)
        except ValueError as error:
            raise ValueError(str(error).replace(f"{path}'", "'").replace(str(path), "that file")) from None
