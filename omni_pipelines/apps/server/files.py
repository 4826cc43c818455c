"""Turns what a request gives for a file into a path, as far as the operator allows."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import av
from PIL import Image

from omni_pipelines.apps.server.service import Service
from omni_pipelines.dialects.http_fields import file_source
from omni_pipelines.media.download import download, is_web_address
from omni_pipelines.media.file_kinds import PILLOW_ERRORS, is_for_pillow, open_image
from omni_pipelines.media.inline import data_of
from omni_pipelines.media.read_ffmpeg import open_file, video_streams
from omni_pipelines.spec.errors import ArgumentError, Message

_PLAYLISTS = (b"ffconcat", b"#EXTM3U", b"<MPD")  # FFmpeg would open the files that these name.
_IDLE_PERIODS_FOR_A_DOWNLOAD = 2  # The request holds its place in the queue meanwhile.


class RequestFiles:
    """One request's files. Those that it brought or made are deleted by `close`."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self._numbers = count()
        self._folder: TemporaryDirectory[str] | None = None

    def new_path(self, suffix: str = "") -> Path:
        self._folder = self._folder or TemporaryDirectory(prefix="omni-request-")
        return Path(self._folder.name, f"{next(self._numbers):04}{suffix}")

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def path_of(self, name: str, source: Any) -> Path:
        """`source` is an upload's bytes, a URL or a path on the server, or an object with one. It may block."""
        source = file_source(name, source)
        if isinstance(source, str) and source.startswith("data:"):
            source = data_of(source, name)
        if isinstance(source, bytes):
            path = self.new_path()
            path.write_bytes(source)
        elif not isinstance(source, str):
            raise ArgumentError("`{}` should be one file or URL.", name)
        elif is_web_address(source):
            path = self._downloaded(name, source)
        else:
            path = self._on_the_server(name, source)
        self._check_content(name, path)
        return path

    def _downloaded(self, name: str, url: str) -> Path:
        if not self.service.allow_urls:
            raise ArgumentError(
                "`{}` is a URL, and this server fetches none. Upload the file, or use a data: URL.", name
            )
        path = self.new_path()
        limits = self.service.limits
        seconds = _IDLE_PERIODS_FOR_A_DOWNLOAD * limits.idle_seconds
        download(url, path, limits.max_body_bytes, seconds=seconds, cancel=self.service.queue.closed)
        return path

    def _on_the_server(self, name: str, source: str) -> Path:
        """A file outside the folder gets the same answer as one that does not exist."""
        folder = self.service.media_folder
        if folder is None:
            raise ArgumentError(
                "`{}` is a path, and this server reads none. Upload the file, or use a data: URL.", name
            )
        written = url2pathname(urlsplit(source).path) if source.startswith("file://") else source
        for start in (Path(), folder):
            try:
                path = (start / written).resolve(strict=True)
            except (OSError, RuntimeError, ValueError):  # RuntimeError is for a loop of links.
                continue
            if path.is_relative_to(folder) and path.is_file():
                return path
        raise ArgumentError("`{}` is no file in the folder that this server may read.", name)

    def _check_content(self, name: str, path: Path) -> None:
        """Only a file's header is read."""
        if is_for_pillow(path):
            pixels = _image_pixels(path)
        else:
            _refuse_playlist(name, path)
            pixels = _frame_pixels(path)
        self.service.limits.require("max_input_pixels", pixels, Message("The size of `{}`", name))


def _refuse_playlist(name: str, path: Path) -> None:
    with path.open("rb") as file:
        opening = file.read(512)
    if any(mark in opening for mark in _PLAYLISTS):
        raise ArgumentError("`{}` is a playlist. Send the video itself.", name)


def _image_pixels(path: Path) -> int:
    try:
        with open_image(path) as image:
            return image.width * image.height
    except (*PILLOW_ERRORS, Image.DecompressionBombError):
        return 0  # Reading it names the fault.


def _frame_pixels(path: Path) -> int:
    """As stored, or as shown if its pixels are wider than high. A file of audio or of actions has none."""
    try:
        with open_file(path) as file:
            streams = [stream for stream in video_streams(file) if stream.codec_context is not None]
            areas = [stream.width * stream.height * max(1, stream.sample_aspect_ratio or 1) for stream in streams]
    except (OSError, av.FFmpegError):
        return 0  # Reading it names the fault.
    return int(max(areas, default=0))
