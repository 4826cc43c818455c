"""Which hosts and pages the server answers."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from omni_pipelines import build_app
from omni_pipelines.apps.sites import Sites
from tests.helpers.browser import chromium
from tests.helpers.serving import serving

VIDEO = {"prompt": "a green cone", "size": "32x32", "num_inference_steps": 1, "num_frames": 3}
SITES = Sites(["Cosmos.example.com"], ["HTTPS://app.example.com:443/"])
OWN = {"host": "localhost:8000"}


@contextmanager
def another_site(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}"
        finally:
            web.shutdown()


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
