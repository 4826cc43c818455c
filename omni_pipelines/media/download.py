"""Downloads an input, within limits on its size and time."""

import math
import string
import time
import urllib.request
from http.client import HTTPException
from pathlib import Path
from threading import Event
from urllib.parse import quote

from omni_pipelines.spec.errors import ArgumentError
from omni_pipelines.spec.limits import limit, require_within


def is_web_address(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def download(
    url: str, target: Path, most_bytes: int | None = None, *, seconds: float | None = None, cancel: Event | None = None
) -> None:
    """`most_bytes` and `seconds` are limits of the caller's own, beside the package's."""

    def require_small(size: int) -> None:
        require_within("download_bytes", size, url)
        if most_bytes is not None and size > most_bytes:
            raise ArgumentError("{} has more than the limit of {:,} bytes.", url, most_bytes)

    def require_in_time() -> None:
        elapsed = time.monotonic() - started
        require_within("download_seconds", int(elapsed), url)
        if seconds is not None and elapsed > seconds:
            raise ArgumentError("{} takes more than the limit of {:g} seconds.", url, seconds)
        if cancel is not None and cancel.is_set():
            raise InterruptedError("The download was cancelled.")

    started = time.monotonic()
    timeout = min(limit("download_seconds"), seconds or math.inf)
    try:
        ascii_url = quote(url, safe=string.printable)
        with urllib.request.urlopen(ascii_url, timeout=timeout) as response, target.open("wb") as file:
            require_small(response.length or 0)
            while chunk := response.read1(2**20):
                file.write(chunk)
                require_small(file.tell())
                require_in_time()
            if response.length:  # what the server announced and has not sent
                raise OSError(f"it ended {response.length:,} bytes early")
    except InterruptedError:
        raise
    except (OSError, HTTPException, UnicodeError) as error:
        raise ArgumentError("Cannot download {}: {}", url, error) from None
