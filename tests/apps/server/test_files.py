"""The paths and URLs that a request may name."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omni_pipelines import ServerLimits
from tests.helpers.media import smooth_frames
from tests.helpers.serving import png, serving

SMALL = {"size": "32x32", "num_inference_steps": 2}
IMAGE = png(smooth_frames(1)[0])


@pytest.fixture(scope="module")
def client(ours):
    with serving(ours("mini"), limits=ServerLimits(max_body_bytes=2**20, max_input_pixels=1000)) as running:
        yield running


def test_files_are_read_only_under_the_named_folder(ours, tmp_path):
    (allowed := tmp_path / "allowed").mkdir()
    for path in (allowed / "in.png", tmp_path / "out.png", tmp_path / "allowed-too.png"):
        path.write_bytes(IMAGE)
    (allowed / "link.png").symlink_to(tmp_path / "out.png")
    with serving(ours("mini"), allowed_local_media_path=allowed) as client:
        edit = partial(client.draw, **SMALL, strength=1)
        assert edit(image="in.png").ok and edit(image=(allowed / "in.png").as_uri()).ok
        outside = ["link.png", "../out.png", f"{allowed}-too.png", (tmp_path / "out.png").as_uri(), "absent.png", "\0"]
        (message,) = {edit(image=path).json()["error"]["message"] for path in outside}
    assert message == "`image` is no file in the folder that this server may read."


def test_a_url_is_fetched_only_if_that_is_allowed(ours, client, tmp_path):
    (tmp_path / "in.png").write_bytes(IMAGE)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever).start()
        edit = SMALL | {"strength": 1, "url": f"http://127.0.0.1:{web.server_port}/in.png"}
        with serving(ours("mini"), allow_urls=True) as allowing:
            statuses = [allowing.draw(**edit).status_code, client.draw(**edit).status_code]
        web.shutdown()
    assert statuses == [200, 400]
