"""Media that come as bytes or inside a URL."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from omni_pipelines.spec.errors import ArgumentError, Message
from omni_pipelines.spec.limits import require_within


@contextmanager
def as_source(source: Any, name: str) -> Iterator[Any]:
    """What the readers take, for bytes, a `data:` URL or a `file:` URL. Anything else is passed on as it is."""
    if isinstance(source, str) and source.startswith("data:"):
        source = data_of(source, name)
    if isinstance(source, str) and source.startswith("file://"):
        yield url2pathname(urlsplit(source).path)
    elif isinstance(source, bytes):
        require_within("download_bytes", len(source), Message("`{}`", name))
        with TemporaryDirectory() as folder:
            path = Path(folder, name)
            path.write_bytes(source)
            try:
                yield path
            except ArgumentError as error:
                raise error.renamed({path: "the data"}) from None
    else:
        yield source


def data_of(url: str, name: str) -> bytes:
    header, _, encoded = url.partition(",")
    require_within("download_bytes", len(encoded) * 3 // 4, Message("`{}`", name))
    if not header.endswith(";base64"):
        raise ArgumentError("`{}`: a data URL should start like data:image/png;base64, (got {!r}).", name, header[:40])
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise ArgumentError("`{}`: the data is not valid base64 ({}).", name, error) from None
