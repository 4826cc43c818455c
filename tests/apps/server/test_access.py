"""Who may use the server: sites, hosts, keys, and what the command refuses to open."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_pipelines import ServerLimits, TextPipeline, build_app
from omni_pipelines.apps.cli import main
from omni_pipelines.apps.sites import Sites
from tests.helpers.browser import chromium
from tests.helpers.checkpoints import edit_json
from tests.helpers.serving import Client, served_by_the_command, serving

VIDEO = {"prompt": "a green cone", "size": "32x32", "num_inference_steps": 1, "num_frames": 3}
SITES = Sites(["Cosmos.example.com"], ["HTTPS://app.example.com:443/"])
OWN = {"host": "localhost:8000"}


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "[::1]:8000"},
        {"host": "LOCALHOST"},
        {"host": "cosmos.example.com:8443"},
        OWN | {"origin": "http://localhost:8000"},
        OWN | {"origin": "https://app.example.com"},
        OWN | {"origin": "https://cosmos.example.com"},  # The proxy has rewritten the host.
        OWN | {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate"},
        OWN | {"sec-fetch-site": "cross-site", "referer": "https://app.example.com/gallery"},
    ],
)
def test_requests_that_are_let_in(headers):
    assert SITES.refusal("GET", headers, "127.0.0.1") is None


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "localhost.example.org"}, "--allow-host"),
        ({"host": "127.0.0.1.example.org:8000"}, "--allow-host"),
        ({"host": "localhost:8000@example.org"}, "--allow-host"),
        ({"host": "example.org", "origin": "http://example.org", "sec-fetch-site": "same-origin"}, "--allow-host"),
        (OWN | {"origin": "null"}, "--allow-origin"),
        (OWN | {"origin": "http://localhost:3000"}, "--allow-origin"),
        (OWN | {"origin": "http://app.example.com"}, "--allow-origin"),
        (OWN | {"origin": "https://app.example.com.example.org"}, "--allow-origin"),
        (OWN | {"sec-fetch-site": "same-site", "sec-fetch-mode": "no-cors"}, "--allow-origin"),
    ],
)
@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "::ffff:127.0.0.1"])
def test_requests_that_are_refused(headers, flag, address):
    assert flag in SITES.refusal("GET", headers, address)


def test_on_a_network_address_any_host_is_answered_but_no_foreign_page():
    assert Sites().refusal("POST", {"host": "gpu-box:8000"}, "192.0.2.7") is None
    assert Sites().refusal("POST", {"host": "gpu-box:8000", "origin": "https://example.org"}, "192.0.2.7")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow_origins": ["example.org"]}, "a scheme and a host"),
        ({"allow_origins": ["https://example.org/app"]}, "a scheme and a host"),
        ({"allow_hosts": ["https://example.org"]}, "should be a name"),
        ({"api_key": []}, "is empty"),
        ({"api_key": ["one", " "]}, "is empty"),
    ],
)
def test_settings_that_would_never_match_are_refused(ours, options, message):
    with pytest.raises(ValueError, match=message):
        build_app(ours("mini"), **options)


@contextmanager
def another_site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}"
        finally:
            web.shutdown()


def test_in_a_browser_only_the_allowed_site_starts_a_job(ours, tmp_path):
    blind_post = (
        "([url, job]) => fetch(url, {method: 'POST', mode: 'no-cors', body: JSON.stringify(job)}).then(() => 0)"
    )
    list_jobs = "url => fetch(url, {headers: {'X-Needs-Preflight': '1'}}).then(reply => reply.json())"
    open_socket = """url => new Promise(done => {
        Object.assign(new WebSocket(url), {onopen: () => done(true), onerror: () => done(false)})
    })"""
    with (
        another_site(tmp_path) as friend,
        another_site(tmp_path) as stranger,
        serving(ours("mini"), allow_origins=[friend]) as client,
        chromium() as browser,
    ):
        page, url = browser.new_page(), f"{client.address}/v1/videos"
        for site in (stranger, friend):
            page.goto(site)
            page.evaluate(blind_post, [url, VIDEO | {"prompt": site}])
            assert page.evaluate(open_socket, f"ws://127.0.0.1:{client.port}/") == (site == friend)
        assert [job["prompt"] for job in page.evaluate(list_jobs, url)["data"]] == [friend]


@pytest.mark.parametrize("keys", [["carol", "dave"], None])
def test_a_caller_cannot_see_or_delete_the_job_of_another(ours, keys):
    with serving(ours("mini"), api_key=keys) as client:
        carol, dave = Client(client.port, "carol"), Client(client.port, "dave")
        job_id = carol.finished(carol.post("/v1/videos", json=VIDEO))["id"]
        path, absent = f"/v1/videos/{job_id}", dave.get("/v1/videos/video_0").json()
        assert [reply.json() for reply in (dave.get(path), dave.get(f"{path}/content"), dave.delete(path))] == [
            absent
        ] * 3
        assert dave.get("/v1/videos").json()["data"] == []
        assert [job["id"] for job in carol.get("/v1/videos").json()["data"]] == [job_id]
        assert carol.get(f"{path}/content").ok


def test_a_caller_that_fills_the_store_loses_its_own_jobs(ours):
    with serving(ours("mini"), limits=ServerLimits(max_stored_bytes=3 * 2**16)) as client:
        carol, dave = Client(client.port, "carol"), Client(client.port, "dave")
        ids = [caller.finished(caller.post("/v1/videos", json=VIDEO))["id"] for caller in (carol, dave, dave, dave)]
        kept = [job["id"] for caller in (carol, dave) for job in caller.get("/v1/videos?order=asc").json()["data"]]
    assert kept == [ids[0], *ids[2:]]


def test_callers_share_no_cached_prefix(pipe):
    def cached_tokens(caller):
        reply = caller.post("/v1/completions", json={"prompt": list(range(20, 90)), "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def prefills_for_an_image(caller):
        prefills = []
        with pipe.transformer.embed_tokens.register_forward_hook(lambda *_: prefills.append(1)):
            assert caller.draw(size="32x32", num_inference_steps=1).ok
        return bool(prefills)

    with serving(pipe, api_key=["carol", "dave"]) as carol:
        callers = [carol, carol, Client(carol.port, "dave")]
        assert [cached_tokens(caller) > 0 for caller in callers] == [False, True, False]
        assert [prefills_for_an_image(caller) for caller in callers] == [True, False, True]


def test_a_model_that_cannot_write_asks_for_a_language_model(ours, llm_folder):
    bodies = {
        "chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": True},
        "completions": {"prompt": "Once", "max_tokens": 1},
        "embeddings": {"input": "Once"},
    }
    with (
        serving(ours("mini")) as alone,
        serving(ours("mini"), TextPipeline.from_pretrained(llm_folder("qwen2"))) as both,
    ):
        for path, body in bodies.items():
            reply = alone.post(f"/v1/{path}", json=body)
            assert reply.status_code == 400 and "--llm" in reply.text
            assert both.post(f"/v1/{path}", json=body).ok


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `omni serve` up to the point where it would listen. Returns its complaint, or None if it got there."""
    monkeypatch.delenv("OMNI_API_KEY", raising=False)

    def run(*flags):
        with mock.patch("socket.socket.bind"), mock.patch("omni_pipelines.apps.server.running.Server") as server:
            main(["serve", *map(str, flags)])
        return None if server.called else capsys.readouterr().err

    return run


def test_an_open_address_needs_a_key_or_a_gateway(command, monkeypatch):
    for host in ("::", "", "gpu-box"):
        assert "Pass --api-key, or --no-auth" in command("--host", host)
    assert "cannot go with --api-key" in command("--api-key", "carol", "--no-auth")
    assert command("--host", "0.0.0.0", "--no-auth") is None
    monkeypatch.setenv("OMNI_API_KEY", " ")
    assert "OMNI_API_KEY is empty" in command("--host", "0.0.0.0")


@pytest.mark.filterwarnings("ignore:This checkpoint asks for")
def test_a_checkpoint_is_not_opened_to_others_without_its_guardrail(command, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("nano"), tmp_path / "guarded")
    edit_json(folder / "model_index.json", enable_safety_checker=True)
    for opening in (["--host", "0.0.0.0", "--api-key", "carol"], ["--allow-host", "cosmos.example.com"]):
        assert "--no-safety-checker" in command("-m", folder, *opening)
    assert command("-m", folder, "--host", "0.0.0.0", "--api-key", "carol", "--no-safety-checker") is None
    assert command("-m", folder) is None


def test_the_command_passes_its_flags_on_and_logs_no_key():
    flags = ["--allow-host", "cosmos.example.com", "--allow-origin", "https://app.example.com", "--log-level", "debug"]
    with served_by_the_command(*flags, environment={"OMNI_API_KEY": "carol-key dave-key"}) as (client, process):
        for key, status in (("carol-key", 200), ("dave-key", 200), ("eve-key", 401)):
            headers = {"Authorization": f"Bearer {key}", "Host": "cosmos.example.com"}
            reply = client.get("/v1/models", headers=headers | {"Origin": "https://app.example.com"})
            assert reply.status_code == status
            assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example.com"
        url, headers = f"ws://127.0.0.1:{client.port}/", {"Authorization": "Api-Key dave-key"}
        with connect(url, additional_headers=headers, proxy=None) as robot:
            assert robot.recv(60)
        with pytest.raises(InvalidStatus, match="403"), connect(url, proxy=None):
            pass
        assert "ended with invalid_api_key" in process.said() and "-key" not in process.said()
