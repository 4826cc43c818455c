"""Who can reach the demo, and what it keeps."""

import json
import socket
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import gradio as gr
import httpx
import psutil
import pytest
from gradio_client import Client, handle_file
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_pipelines import build_demo
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.demo import Demo
from omni_pipelines.apps.demo import page
from tests.apps.test_demo import CLIENT, until
from tests.helpers.processes import omni

QUICK = {"prompt": "a", "seed": 4, "num_inference_steps": 1}


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    """No test can open a real tunnel."""
    monkeypatch.delenv("OMNI_AUTH", raising=False)
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    monkeypatch.setattr("gradio.networking.setup_tunnel", mock.Mock(side_effect=AssertionError))


@contextmanager
def launched(app):
    _, address, _ = app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
    try:
        yield address
    finally:
        app.close()


@contextmanager
def tunnel(port, public_host):
    """A stand-in on loopback for Gradio's tunnel. It passes on GET requests under the public link's name."""

    class Forwarder(BaseHTTPRequestHandler):
        def do_GET(self):
            headers = {"Host": public_host, "Origin": self.headers.get("Origin", f"https://{public_host}")}
            self.send_response(httpx.get(f"http://127.0.0.1:{port}{self.path}", headers=headers).status_code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_other_sites_and_hosts_are_refused_by_default(ours):
    with launched(build_demo(ours("mini"))) as address:
        join, body = f"{address}gradio_api/queue/join", {"data": [], "fn_index": 0, "session_hash": "a"}
        for origin in ("https://other.example", "http://localhost:3000", "null"):
            assert httpx.post(join, json=body, headers={"Origin": origin}).status_code == 403
        assert httpx.get(f"{address}config", headers={"Host": "other.example"}).status_code == 403
        assert httpx.get(f"{address}config", headers={"Origin": address.rstrip("/")}).status_code == 200


def test_a_websocket_of_another_site_is_refused(ours):
    async def greet(websocket):
        await websocket.accept()
        await websocket.close()

    app = build_demo(ours("mini"))
    with launched(app) as address:
        app.app.router.add_websocket_route("/socket", greet)  # Gradio has none of its own, but its plugins do.
        url = f"{address.replace('http', 'ws')}socket"
        with connect(url, origin=address.rstrip("/")):
            pass
        with pytest.raises(InvalidStatus, match="403"), connect(url, origin="https://other.example"):
            pass


def test_sites_cannot_be_allowed_for_an_app_that_another_launches(ours):
    with pytest.raises(ValueError, match="your own Blocks"), gr.Blocks(analytics_enabled=False):
        build_demo(ours("mini"), allow_hosts="studio.example")


def test_the_command_listens_on_loopback_asks_for_the_password_and_allows_the_named_sites():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, friend = f"http://127.0.0.1:{port}", "https://friend.example"
    flags = ["--allow-host", "studio.example", "--allow-origin", friend, "--log-level", "info"]
    with omni("demo", "--port", port, "--auth", "ann:a:b", *flags) as process:
        server = psutil.Process(process.pid)
        until(lambda: any(c.status == "LISTEN" and c.laddr.port == port for c in server.net_connections()))
        assert {c.laddr.ip for c in server.net_connections()} == {"127.0.0.1"}
        with pytest.raises(ValueError, match="credentials"):
            Client(address, **CLIENT)
        client = Client(address, auth=("ann", "a:b"), **CLIENT)
        assert client.predict(**QUICK, api_name="/image")[1].startswith("Seed 4")
        client.close()

        with httpx.Client(base_url=address, timeout=60) as visitor:
            visitor.post("/login", data={"username": "ann", "password": "a:b"})
            assert visitor.get("/config", headers={"Origin": friend}).headers["Access-Control-Allow-Origin"] == friend
            assert visitor.get("/config", headers={"Origin": friend}).status_code == 200
            asking = {"Origin": friend, "Access-Control-Request-Method": "POST"}
            preflight = visitor.options("/gradio_api/queue/join", headers=asking)
            assert preflight.headers["Access-Control-Allow-Origin"] == friend
            assert (
                preflight.headers["Access-Control-Allow-Credentials"] == "true"
            )  # Gradio's JavaScript client needs it.
            assert visitor.get("/", headers={"Host": "studio.example"}).status_code == 200
            assert visitor.get("/", headers={"Host": "friend.example"}).status_code == 403
        assert '"GET / HTTP/1.1" 403' in process.said()


def test_share_answers_under_its_own_link_and_asks_for_the_password_there(monkeypatch):
    statuses = {}

    def visit_and_close(app):
        try:
            with tunnel(app.server_port, "ours.share.example") as link:
                statuses["page"] = httpx.get(link).status_code
                statuses["without a sign-in"] = httpx.get(f"{link}config").status_code
                statuses["another site"] = httpx.get(link, headers={"Origin": "https://b.share.example"}).status_code
            with tunnel(app.server_port, "b.share.example") as link:
                statuses["another link"] = httpx.get(link).status_code
        finally:
            app.close()

    monkeypatch.setattr("gradio.networking.setup_tunnel", lambda **_: "http://ours.share.example")
    monkeypatch.setattr("gradio.Blocks.block_thread", visit_and_close)
    assert main(["demo", "--share", "--auth", "ann:secret"]) == 0
    assert statuses == {"page": 200, "without a sign-in": 401, "another site": 403, "another link": 403}


@pytest.mark.parametrize("flags", [["--host", "::"], ["--host", "192.0.2.1"], ["--share", "--host", "localhost"]])
def test_it_opens_up_only_with_a_password_or_no_auth(flags, capsys):
    with mock.patch("gradio.Blocks.launch") as launch:
        assert main(["demo", *flags]) == 1 and not launch.called
        assert "Pass --auth, or --no-auth" in capsys.readouterr().err
        assert main(["demo", *flags, "--no-auth"]) == 0 and launch.call_args.kwargs["auth"] is None


def test_a_checkpoint_is_not_shared_without_the_guardrail_that_it_asks_for(folder, capsys):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"enable_safety_checker": True}))
    command = ["demo", "-m", str(folder), "--share", "--auth", "ann:secret"]
    with mock.patch("gradio.Blocks.launch") as launch:
        assert main(command) == 1 and not launch.called
        assert "--no-safety-checker" in capsys.readouterr().err
        assert main([*command, "--no-safety-checker"]) == 0 and launch.called


def test_memory_is_planned_for_the_largest_renders_that_the_limits_allow(folder_of, capsys):
    with mock.patch.object(Demo, "fitted_options", side_effect=MemoryError("Too large.")) as plan:
        assert main(["demo", "-m", str(folder_of("nano")), "--max-pixels", "204800", "--max-frames", "63"]) == 1
    size = {"height": 448, "width": 448, "upsample": True}
    assert dict(plan.call_args.args[1]) == {
        "image": size | {"num_images_per_prompt": 2},
        "video": size | {"num_frames": 61},
    }
    assert "--max-frames 63, which you can lower" in capsys.readouterr().err


def test_uploads_and_results_are_deleted_after_an_hour(ours, monkeypatch, tmp_path):
    class Clock(datetime):
        ahead, readings = timedelta(minutes=50), 0

        @classmethod
        def now(cls):
            cls.readings += 1
            return datetime.now() + cls.ahead

    def kept():
        return {file.name for file in (tmp_path / "gradio").rglob("*") if file.is_file()}

    monkeypatch.setattr(page, "_CLEANUP_INTERVAL", 0.05)
    monkeypatch.setattr("gradio.route_utils.datetime", Clock)
    Image.new("RGB", (128, 128)).save(first := tmp_path / "first.png")
    with launched(build_demo(ours("mini"))) as address:
        client = Client(address, download_files=tmp_path / "downloads", **CLIENT)
        client.predict(**QUICK, image=handle_file(first), num_frames=2, api_name="/video")
        client.close()
        readings = Clock.readings
        until(lambda: Clock.readings > readings + 10)
        assert {"first.png", "seed-4.mp4"} <= kept()
        Clock.ahead = timedelta(minutes=61)
        until(lambda: not kept())
