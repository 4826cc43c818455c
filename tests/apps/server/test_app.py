"""The app's description of itself."""

import json

import pytest
from playwright.sync_api import expect

from omni_pipelines import ServerLimits
from tests.helpers.browser import chromium
from tests.helpers.serving import serving


@pytest.fixture(scope="module")
def client(ours):
    with serving(ours("mini"), limits=ServerLimits(max_body_bytes=2**20, max_input_pixels=1000)) as running:
        yield running


def test_the_docs_page_works_without_a_network(client):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{client.address}/docs")
        expect(page.get_by_text("/v1/videos/sync").first).to_be_visible(timeout=60_000)
    assert "guidance_scale" in json.dumps(client.get("/openapi.json").json()["paths"]["/v1/images/generations"])
