"""Launches the demo, and does what its visitors and API clients do."""

import re
from contextlib import closing, contextmanager

import numpy as np
from gradio_client import Client
from playwright.sync_api import expect

from omni_pipelines.apps.demo.page import LAUNCH_OPTIONS


@contextmanager
def launched(app, **options):
    """Yields the address."""
    _, address, _ = app.launch(
        server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, **LAUNCH_OPTIONS, **options
    )
    with closing(app):
        yield address


def client_of(address, **options):
    return closing(Client(address, verbose=False, analytics_enabled=False, **options))


def assert_same(image, other):
    assert abs(np.asarray(image).astype(int) - np.asarray(other)).max() <= 1


class Visitor:
    """Its methods work on the tab that is showing."""

    def __init__(self, page):
        self.page = page
        self.tab = page.get_by_role("tabpanel").filter(visible=True)
        self.status = self.tab.get_by_role("textbox", name="Seed and timings")
        self.prompt = self.tab.locator("[id$=-prompt] textarea")
        self.results = self.tab.locator(".stage figure > :is(img, video):not(.preview)")
        expect(self.tab.get_by_text("will appear here")).to_be_visible()

    def field(self, name):
        if name == "Seed":
            return self.tab.get_by_role("textbox", name="Seed (-1: any)")
        return self.tab.get_by_role("spinbutton", name=name)

    def button(self, name):
        return self.tab.get_by_role("button", name=name).first

    def show(self, tab):
        self.page.get_by_role("tab", name=tab).click()
        expect(self.page.locator(f"#{tab.lower()}-prompt")).to_be_visible()

    def scroll_to_top(self, part):
        part.evaluate("part => part.scrollIntoView({behavior: 'instant'})")

    def start(self, prompt="a green cone", **fields):
        self.prompt.fill(prompt)
        for name, value in ({"Steps": 2} | fields).items():
            self.field(name).fill(str(value))
        self.button("Generate").click()

    def draw(self, prompt="a green cone", Seed=7, **fields):
        self.start(prompt, Seed=Seed, **fields)
        expect(self.status).to_have_value(re.compile(f"Seed {Seed}"))
        expect(self.tab.get_by_role("link", name=f"Download, seed {Seed}")).to_be_visible()

    def paint(self, x, y):
        """A short stroke from this place, which is given in shares of the image's width and height."""
        canvas, mouse = self.tab.locator("#edit-brush canvas"), self.page.mouse
        expect(canvas).to_be_visible()
        box = canvas.bounding_box()
        canvas.hover(position={"x": x * box["width"], "y": y * box["height"]})
        mouse.down()
        canvas.hover(position={"x": (x + 0.05) * box["width"], "y": y * box["height"]})
        mouse.up()

    def download(self, seed, folder):
        with self.page.expect_download(timeout=60_000) as download:
            self.tab.get_by_role("link", name=f"Download, seed {seed}").click()
        download.value.save_as(folder / download.value.suggested_filename)
        return folder / download.value.suggested_filename

    def upload(self, label, name, data):
        block = self.tab.locator(".omni-drop", has_text=label)
        if block.get_by_role("button", name="Clear").count():
            block.get_by_role("button", name="Clear").click()
        block.locator("input[type=file]").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})
