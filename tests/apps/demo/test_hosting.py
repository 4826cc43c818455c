"""Who can reach the demo, and what it keeps."""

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
from gradio_client import handle_file
from gradio_client.exceptions import AppError
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_pipelines import build_demo
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.cli.demo import Demo
from omni_pipelines.apps.demo import page
from tests.helpers.checkpoints import edit_json, load
from tests.helpers.demo import client_of, launched
from tests.helpers.processes import omni
from tests.helpers.serving import until

QUICK = {"prompt": "a", "seed": 4, "num_inference_steps": 1}


@pytest.fixture(scope="module")
def app(mini):
    built = build_demo(mini)
    with launched(built):
        yield built


@contextmanager
def answering(status_for):
    """A server on loopback that answers each GET request with this function's status. Yields its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status_for(self))
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def tunnel(port, public_host):
    """A stand-in for Gradio's tunnel. It passes on requests under the public link's name."""

    def forward(request):
        headers = {"Host": public_host, "Origin": request.headers.get("Origin", f"https://{public_host}")}
        return httpx.get(f"http://127.0.0.1:{port}{request.path}", headers=headers).status_code

    return answering(forward)


@pytest.fixture
def guarded_checkpoint(folder):
    """It asks for NVIDIA's guardrail, which is not installed."""
    edit_json(folder / "model_index.json", enable_safety_checker=True)
    return folder


def test_other_sites_and_hosts_are_refused_by_default(app):
    address = app.local_url
    join, body = f"{address}gradio_api/queue/join", {"data": [], "fn_index": 0, "session_hash": "a"}
    for origin in ("https://other.example", "http://localhost:3000", "null"):
        assert httpx.post(join, json=body, headers={"Origin": origin}).status_code == 403
    assert httpx.get(f"{address}config", headers={"Host": "other.example"}).status_code == 403
    assert httpx.get(f"{address}config", headers={"Origin": address.rstrip("/")}).status_code == 200


@pytest.mark.parametrize("parameter", ["image", "negative_prompt"])
def test_a_file_that_is_given_by_its_url_is_not_fetched(app, monkeypatch, parameter):
    async def fetch_as_if_public(url):
        return httpx.get(url)

    # Gradio itself refuses only private addresses, such as this one.
    monkeypatch.setattr("gradio.processing_utils.async_ssrf_protected_get", fetch_as_if_public)
    answer = mock.Mock(return_value=200)
    with answering(answer) as site, client_of(app.local_url) as client, pytest.raises(AppError, match="no URLs"):
        client.predict(**QUICK, **{parameter: handle_file(f"{site}first.png")}, api_name="/video")
    assert not answer.called


def test_uploads_have_a_limit_by_default(app):
    reply = httpx.post(f"{app.local_url}gradio_api/upload", files={"files": bytes(31 * 2**20)}, timeout=60)
    assert reply.status_code == 413


def test_a_websocket_of_another_site_is_refused(app):
    async def greet(websocket):
        await websocket.accept()
        await websocket.close()

    app.app.router.add_websocket_route("/socket", greet)  # Gradio has none of its own, but its plugins do.
    url = f"{app.local_url.replace('http', 'ws')}socket"
    with connect(url, origin=app.local_url.rstrip("/")):
        pass
    with pytest.raises(InvalidStatus, match="403"), connect(url, origin="https://other.example"):
        pass


@pytest.mark.parametrize("option", [{"allow_hosts": "studio.example"}, {"no_auth": True}])
def test_access_cannot_be_set_for_an_app_that_another_launches(mini, option):
    with pytest.raises(ValueError, match="your own Blocks"), gr.Blocks(analytics_enabled=False):
        build_demo(mini, **option)


def test_python_opens_up_only_with_a_password_or_no_auth(mini, monkeypatch):
    plain, behind_gateway = build_demo(mini), build_demo(mini, no_auth=True)
    monkeypatch.setenv("GRADIO_SHARE", "True")
    with mock.patch("gradio.Blocks.launch") as launch:
        for options in ({"share": True}, {"share": False, "server_name": "0.0.0.0"}, {}):
            with pytest.raises(ValueError, match="anyone who can reach"):
                plain.launch(**options)
            plain.launch(**options, auth=("ann", "secret"))
            behind_gateway.launch(**options)
        plain.launch(share=False)
    assert launch.call_count == 7


def test_python_shares_no_checkpoint_without_the_guardrail_that_it_asks_for(guarded_checkpoint):
    with pytest.warns(UserWarning, match="guardrail"):
        app = build_demo(load(guarded_checkpoint))
    with mock.patch("gradio.Blocks.launch") as launch:
        with pytest.raises(ValueError, match="enable_safety_checker=False"):
            app.launch(share=True, auth=("ann", "secret"))
        app.launch()
    assert launch.call_count == 1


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
            client_of(address)
        with client_of(address, auth=("ann", "a:b")) as client:
            assert client.predict(**QUICK, api_name="/image")[1].startswith("Seed 4")

        with httpx.Client(base_url=address, timeout=60) as visitor:
            visitor.post("/login", data={"username": "ann", "password": "a:b"})
            assert visitor.get("/config", headers={"Origin": friend}).headers["Access-Control-Allow-Origin"] == friend
            assert visitor.get("/config", headers={"Origin": friend}).status_code == 200
            asking = {"Origin": friend, "Access-Control-Request-Method": "POST"}
            preflight = visitor.options("/gradio_api/queue/join", headers=asking)
            assert preflight.headers["Access-Control-Allow-Origin"] == friend
            # Gradio's JavaScript client needs this.
            assert preflight.headers["Access-Control-Allow-Credentials"] == "true"
            assert visitor.get("/", headers={"Host": "studio.example"}).status_code == 200
            assert visitor.get("/", headers={"Host": "friend.example"}).status_code == 403
        assert '"GET / HTTP/1.1" 403' in process.said()


def test_the_command_prints_its_address_and_no_advice_for_python(monkeypatch, capsys):
    monkeypatch.setattr("gradio.Blocks.block_thread", lambda app: app.close(verbose=False))
    assert main(["demo"]) == 0
    said = capsys.readouterr().out
    assert "http://127.0.0.1:" in said and "launch()" not in said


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
    with mock.patch("gradio.Blocks.launch") as launch, mock.patch("gradio.Blocks.block_thread"):
        assert main(["demo", *flags]) == 1 and not launch.called
        assert "Pass --auth, or --no-auth" in capsys.readouterr().err
        assert main(["demo", *flags, "--no-auth"]) == 0 and launch.call_args.kwargs["auth"] is None


def test_the_command_shares_no_checkpoint_without_the_guardrail_that_it_asks_for(guarded_checkpoint, capsys):
    command = ["demo", "-m", str(guarded_checkpoint), "--share", "--auth", "ann:secret"]
    with mock.patch("gradio.Blocks.launch") as launch, mock.patch("gradio.Blocks.block_thread"):
        assert main(command) == 1 and not launch.called
        assert "--no-safety-checker" in capsys.readouterr().err
        assert main([*command, "--no-safety-checker"]) == 0 and launch.called


def test_memory_is_planned_for_the_largest_renders_that_the_limits_allow(folder_of, capsys):
    with mock.patch.object(Demo, "fitted_options", side_effect=MemoryError("Too large.")) as plan:
        assert main(["demo", "-m", str(folder_of("nano")), "--max-pixels", "204800", "--max-frames", "63"]) == 1
    size = {"height": 448, "width": 448}
    assert dict(plan.call_args.args[1]) == {
        "image": size | {"num_images_per_prompt": 2},
        "video": size | {"num_frames": 61},
    }
    assert "--max-frames 63, which you can lower" in capsys.readouterr().err


def test_uploads_and_results_are_deleted_after_an_hour(mini, monkeypatch, tmp_path):
    class Clock(datetime):
        ahead, readings = timedelta(minutes=50), 0

        @classmethod
        def now(cls):
            cls.readings += 1
            return datetime.now() + cls.ahead

    def kept():
        return {file.name for file in (tmp_path / "gradio").rglob("*") if file.is_file()}

    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path / "gradio"))
    monkeypatch.setattr(page, "_CLEANUP_INTERVAL", 0.05)
    monkeypatch.setattr("gradio.route_utils.datetime", Clock)
    Image.new("RGB", (128, 128)).save(first := tmp_path / "first.png")
    with launched(build_demo(mini)) as address:
        with client_of(address, download_files=tmp_path / "downloads") as client:
            client.predict(**QUICK, image=handle_file(first), num_frames=2, api_name="/video")
        readings = Clock.readings
        until(lambda: Clock.readings > readings + 10)
        assert {"first.png", "seed-4.mp4"} <= kept()
        Clock.ahead = timedelta(minutes=61)
        until(lambda: not kept())
