"""The Play tab in Chromium, with a keyboard and on a phone."""

import base64
import io
import re

import gradio as gr
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from omni_pipelines import Cosmos3WorldPipeline, DemoLimits, World, build_demo, read_metadata
from omni_pipelines.apps.cli import main
from tests.helpers.browser import chromium
from tests.helpers.demo import launched
from tests.helpers.media import read_clip
from tests.helpers.serving import until

PHONE = {"viewport": {"width": 390, "height": 760}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def sim():
    return Cosmos3WorldPipeline.from_pretrained("mini-world")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as program:
        yield program


@pytest.fixture
def steps(monkeypatch):
    """Each step's world, and its first row."""
    taken, step = [], World.step

    def noted(world, actions):
        taken.append((world, actions[0].tolist()))
        return step(world, actions)

    monkeypatch.setattr(World, "step", noted)
    return taken


class Player:
    def __init__(self, page, address):
        self.page = page
        page.goto(address)
        page.get_by_role("tab", name="Play").click()
        self.tab = page.get_by_role("tabpanel").filter(visible=True)
        self.screen, self.notice = self.tab.locator(".screen img"), self.tab.locator(".omni-play .omni-notice")

    def button(self, name):
        return self.tab.get_by_role("button", name=name, exact=True)

    def start(self, seed="1"):
        self.tab.get_by_role("textbox", name="Seed").fill(seed)
        self.button("Start").click()

    def wait_for_frame(self, number):
        expect(self.tab.locator(".position")).to_have_text(re.compile(f"Frame {number},"))

    def shown(self):
        _, data = self.screen.get_attribute("src").split(",")
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))).astype(int)


def test_keys_steer_rewind_and_download_and_leaving_closes_the_world(browser, mini, sim, steps, tmp_path):
    with launched(build_demo(mini, world=sim)) as address, browser.new_page() as page:
        player = Player(page, address)
        player.start()
        player.wait_for_frame(1)
        for key, frame in (("ArrowRight", 3), ("ArrowUp", 5), ("Backspace", 3), ("ArrowDown", 5)):
            page.keyboard.press(key)
            player.wait_for_frame(frame)
        assert [row for _, row in steps] == [[1, 0], [0, 1], [0, -1]]

        with page.expect_download() as download:
            player.button("Download").click()
        download.value.save_as(file := tmp_path / download.value.suggested_filename)
        own = sim("A red cube on a white table.", seed=1, actions=[[1, 0]] * 2 + [[0, -1]] * 2)
        assert np.array_equal(read_clip(file), read_clip(own.save(tmp_path / "own.mp4")[0]))
        assert abs(player.shown() - own.frames[0][-1]).mean() < 2
        assert (file.name, read_metadata(file)["settings"]["seed"]) == ("world-seed-1.mp4", 1)

        for key in ("ArrowLeft", "ArrowUp"):
            page.keyboard.down(key)
        player.wait_for_frame(r"1\d")
        assert steps[-1][1] == [-1, 1]
        page.goto("about:blank")
        until(lambda: all(world.closed for world, _ in steps), seconds=60)


def test_a_phone_shows_the_world_with_its_buttons_and_hears_of_each_limit(browser, sim, steps):
    app = build_demo(sim, limits=DemoLimits(max_world_frames=9, world_idle_seconds=8))
    with launched(app) as address, browser.new_page(**PHONE) as page:
        player = Player(page, address)
        expect(page.get_by_role("tab")).to_have_count(1)
        player.start(seed="<b>one</b>")
        expect(player.notice).to_contain_text("Seed should be a whole number")
        player.start()
        player.wait_for_frame(1)
        for part in (player.screen, player.button("Left"), player.button("Download")):
            expect(part).to_be_in_viewport(ratio=1)

        player.button("Left").tap()
        player.wait_for_frame(3)
        player.button("Rewind").tap()
        player.wait_for_frame(1)
        player.button("Right").hover()
        page.mouse.down()
        expect(player.notice).to_contain_text("allows 9 frames")
        page.mouse.up()
        assert [row for _, row in steps] == [[-1, 0]] + [[1, 0]] * 4

        until(lambda: steps[-1][0].closed, seconds=60)
        player.button("Up").tap()
        expect(player.notice).to_contain_text("This world was closed")
        expect(player.button("Up")).to_be_disabled()


@pytest.mark.parametrize(
    ("flags", "tabs"), [([], ["Image", "Video", "Edit", "Play"]), (["-m", "mini-world"], ["Play"])]
)
def test_the_command_offers_it(flags, tabs, monkeypatch):
    launched_apps = []
    monkeypatch.setattr(gr.Blocks, "launch", lambda app, **_: launched_apps.append(app))
    monkeypatch.setattr(gr.Blocks, "block_thread", lambda app: None)
    assert main(["demo", *flags]) == 0
    assert [block.label for block in launched_apps[0].blocks.values() if isinstance(block, gr.Tab)] == tabs
