"""Turns what a request gives for a file into a path, as far as the operator allows."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from PIL import Image

from omni_pipelines.apps.server.service import Service
from omni_pipelines.media.download import download, is_web_address
from omni_pipelines.media.inline import data_of
from omni_pipelines.spec.pictures import PILLOW_ERRORS, is_for_pillow, open_picture

_PLAYLISTS = (b"ffconcat", b"#EXTM3U", b"<MPD")  # FFmpeg would open the files that these name.


class RequestFiles:
    """One request's files. Those that it brought or made are deleted by `close`."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.shown: dict[str, str] = {}  # what messages say in place of each path
        self._folder: TemporaryDirectory[str] | None = None

    def new_path(self, suffix: str = "") -> Path:
        self._folder = self._folder or TemporaryDirectory(prefix="omni-request-")
        path = Path(self._folder.name, f"{len(self.shown):04}{suffix}")
        self.shown[str(path)] = "the file"
        return path

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()

    def path_of(self, name: str, source: Any) -> Path:
        """`source` is an upload's bytes, a URL or a path on the server. It may block."""
        if isinstance(source, list) and len(source) == 1:
            (source,) = source
        if isinstance(source, str) and source.startswith("data:"):
            source = data_of(source, name)
        if isinstance(source, bytes):
            path = self.new_path()
            path.write_bytes(source)
        elif not isinstance(source, str):
            raise ValueError(f"`{name}` should be one file or URL.")
        elif is_web_address(source):
            path = self._downloaded(name, source)
        else:
            path = self._on_the_server(name, source)
        self._check_content(name, path)
        return path

    def _downloaded(self, name: str, url: str) -> Path:
        if not self.service.allow_urls:
            raise ValueError(f"`{name}` is a URL, and this server fetches none. Upload the file, or use a data: URL.")
        path = self.new_path()
        download(url, path, self.service.limits.max_body_bytes)
        return path

    def _on_the_server(self, name: str, source: str) -> Path:
        """A file outside the folder gets the same answer as one that does not exist."""
        folder = self.service.media_folder
        if folder is None:
            raise ValueError(f"`{name}` is a path, and this server reads none. Upload the file, or use a data: URL.")
        written = url2pathname(urlsplit(source).path) if source.startswith("file://") else source
        for start in (Path(), folder):
            try:
                path = (start / written).resolve(strict=True)
            except (OSError, RuntimeError, ValueError):  # RuntimeError is for a loop of links.
                continue
            if path.is_relative_to(folder) and path.is_file():
                self.shown[str(path)] = "the file"
                return path
        raise ValueError(f"`{name}` is no file in the folder that this server may read.")

    def _check_content(self, name: str, path: Path) -> None:
        if not is_for_pillow(path):
            with path.open("rb") as file:
                opening = file.read(512)
            if any(mark in opening for mark in _PLAYLISTS):
                raise ValueError(f"`{name}` is a playlist. Send the clip itself.")
            return
        try:
            with open_picture(path) as picture:
                pixels = picture.width * picture.height
        except (*PILLOW_ERRORS, Image.DecompressionBombError):
            return  # Reading it names the fault.
        self.service.limits.require("max_input_pixels", pixels, f"The size of `{name}`")
