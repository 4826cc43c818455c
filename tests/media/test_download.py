"""A caller's own ways to end a download."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from omni_pipelines.media.download import download


@pytest.fixture
def url(tmp_path):
    (tmp_path / "source").write_bytes(b"content")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/source"
        server.shutdown()


def test_a_download_ends_when_it_is_late_or_cancelled(url, tmp_path):
    target, cancel = tmp_path / "target", Event()
    download(url, target, seconds=60, cancel=cancel)
    assert target.read_bytes() == b"content"
    with pytest.raises(ValueError, match=r"takes more than the limit|timed out"):
        download(url, target, seconds=1e-6)
    cancel.set()
    with pytest.raises(InterruptedError):
        download(url, target, cancel=cancel)


@pytest.mark.parametrize("written", ["café", "caf%C3%A9"])
def test_a_url_may_have_letters_outside_ascii(url, tmp_path, written):
    (tmp_path / "café").write_bytes(b"coffee")
    download(url.replace("source", written), tmp_path / "target")
    assert (tmp_path / "target").read_bytes() == b"coffee"
