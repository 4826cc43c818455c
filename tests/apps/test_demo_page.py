"""The demo in Chromium, as a visitor uses it."""

import io
import re
import threading

import gradio as gr
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from omni_pipelines import Cosmos3ImagePipeline, DemoLimits, build_demo, read_metadata
from omni_pipelines.apps.demo.page import LAUNCH_OPTIONS
from tests.apps.test_demo import assert_same, until
from tests.helpers.browser import chromium
from tests.helpers.checkpoints import quiet
from tests.helpers.media import read_clip

ENDLESS = 5000  # steps


@pytest.fixture(scope="module")
def mini():
    """It has an adapter that is loaded but not active."""
    pipe, generator = quiet(Cosmos3ImagePipeline.from_pretrained("mini")), torch.Generator().manual_seed(0)
    shapes = {"A": (2, 160), "B": (128, 2)}
    tensors = {
        f"layers.0.self_attn.add_q_proj.lora_{x}.weight": torch.randn(shapes[x], generator=generator) for x in "AB"
    }
    pipe.load_lora_weights(tensors, "style")
    pipe.set_adapters([])
    return pipe


@pytest.fixture(scope="module")
def address(mini):
    with gr.Blocks(analytics_enabled=False) as own_app:
        build_demo(mini, limits=DemoLimits(max_pixels=192 * 192, max_frames=17, max_steps=ENDLESS))
    _, url, _ = own_app.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True, **LAUNCH_OPTIONS)
    yield url
    own_app.close()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=60_000)
    with chromium() as launched:
        yield launched


class Visitor:
    """Its methods work on the tab that is showing."""

    def __init__(self, page):
        self.page = page
        self.tab = page.get_by_role("tabpanel").filter(visible=True)
        self.status = self.tab.get_by_role("textbox", name="Seed and timings")
        self.prompt = self.tab.locator("[id$=-prompt] textarea")
        self.results = self.tab.locator(".stage figure > :is(img, video):not(.preview)")

    def number(self, name):
        return self.tab.get_by_role("spinbutton", name=name)

    def button(self, name):
        return self.tab.get_by_role("button", name=name).first

    def show(self, tab):
        self.page.get_by_role("tab", name=tab).click()
        expect(self.page.locator(f"#{tab.lower()}-prompt")).to_be_visible()

    def start(self, prompt="a green cone", **numbers):
        self.prompt.fill(prompt)
        for name, value in ({"Steps": 2} | numbers).items():
            self.number(name).fill(str(value))
        self.button("Generate").click()

    def draw(self, prompt="a green cone", Seed=7, **numbers):
        self.start(prompt, Seed=Seed, **numbers)
        expect(self.status).to_have_value(re.compile(f"Seed {Seed}"))
        expect(self.tab.get_by_role("link", name=f"Download, seed {Seed}")).to_be_visible()

    def download(self, seed, folder):
        with self.page.expect_download() as download:
            self.tab.get_by_role("link", name=f"Download, seed {seed}").click()
        download.value.save_as(folder / download.value.suggested_filename)
        return folder / download.value.suggested_filename

    def upload(self, label, name, data):
        block = self.tab.locator(".omni-drop", has_text=label)
        if block.get_by_role("button", name="Clear").count():
            block.get_by_role("button", name="Clear").click()
        block.locator("input[type=file]").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})


@pytest.fixture
def visit(browser, address):
    contexts, faults = [], []

    def open_page(width=1280, height=720, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": height}, **options))
        page = contexts[-1].new_page()
        page.on(
            "request", lambda request: request.url.startswith((address, "data:", "blob:")) or faults.append(request)
        )
        page.goto(address)
        expect(page.locator("#image-prompt textarea")).to_be_editable()
        return Visitor(page)

    yield open_page
    for context in contexts:
        for page in context.pages:
            page.close()
        context.close()
    assert not faults  # The page asks no other host.


def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def test_a_first_frame_that_is_damaged_heic_or_16_bit(visit, tmp_path):
    pillow_heif.register_heif_opener()
    visitor, grey = visit(), Image.fromarray(np.full((128, 128), 100 * 257, np.uint16))
    visitor.show("Video")
    visitor.upload("First frame", "a.png", encoded(grey, "PNG")[:-60])
    expect(visitor.status).to_have_value(re.compile("Picture: that file is damaged"))
    expect(visitor.page.locator("[aria-live]", has_text="damaged").first).to_be_visible()
    visitor.start(Frames=3)
    expect(visitor.status).to_have_value(re.compile("Picture: that file is damaged"))

    files = {"a.heic": encoded(Image.new("RGB", (128, 128), (100,) * 3), "HEIF"), "b.png": encoded(grey, "PNG")}
    for seed, (name, data) in enumerate(files.items()):
        visitor.upload("First frame", name, data)
        expect(visitor.tab.locator(".image-frame img")).to_be_visible()
        visitor.draw(Seed=seed, Frames=3)
        assert abs(read_clip(visitor.download(seed, tmp_path))[0].mean() - 100) < 12
    visitor.page.wait_for_function("document.querySelector('.stage video').currentTime > 0")


@pytest.mark.parametrize(("width", "height"), [(390, 760), (1280, 720), (1920, 1080)])
def test_progress_and_then_the_whole_picture_are_in_view(visit, width, height):
    visitor = visit(width, height)
    visitor.start(Steps=ENDLESS)
    expect(visitor.status).to_have_value(re.compile(rf"Step \d+ of {ENDLESS}"))
    for part in (visitor.status, visitor.tab.locator(".preview"), visitor.button("Stop")):
        expect(part).to_be_in_viewport(ratio=0.99)
    visitor.button("Stop").click()
    expect(visitor.status).to_have_value("Stopped.")
    visitor.draw()
    expect(visitor.results).to_be_in_viewport(ratio=0.99)
    expect(visitor.results).to_have_css("object-fit", "contain")


def test_stop_ends_only_its_own_tab_and_brings_the_earlier_result_back(visit, mini):
    visitor = visit()
    visitor.draw()
    visitor.start(Steps=ENDLESS)
    expect(visitor.tab.locator(".preview")).to_be_visible()
    expect(visitor.button("Generate")).to_be_disabled()
    visitor.show("Video")
    visitor.start(Steps=ENDLESS, Frames=3)
    expect(visitor.status).to_have_value(re.compile("Step"))
    visitor.button("Stop").click()
    expect(visitor.status).to_have_value("Stopped.")

    visitor.show("Image")
    expect(visitor.status).not_to_have_value(visitor.status.input_value())
    expect(visitor.status).to_have_value(re.compile("Step"))
    visitor.button("Stop").click()
    expect(visitor.results).to_have_attribute("src", re.compile("seed-7.png"))
    expect(visitor.button("Generate")).to_be_enabled()
    until(lambda: not mini.transformer.weights_lock.in_use)

    newest_session = mini.sessions.names[-1]
    visitor.page.close()
    until(lambda: newest_session not in mini.sessions.names)


def test_stop_works_when_the_first_updates_reach_the_page_together(visit):
    """One tab's render keeps the stream open, so the other's updates pile up until its request is answered."""
    visitor = visit()

    def answer_late(route):
        response = route.fetch()
        visitor.page.wait_for_timeout(1000)
        route.fulfill(response=response)

    visitor.start(Steps=ENDLESS)
    expect(visitor.status).to_have_value(re.compile("Step"))
    visitor.show("Video")
    visitor.page.route("**/queue/join*", answer_late)
    visitor.start(Steps=ENDLESS, Frames=3)
    expect(visitor.status).to_have_value(re.compile("Step"))
    visitor.page.unroute_all(behavior="wait")
    for tab in ("Video", "Image"):
        visitor.show(tab)
        visitor.button("Stop").click()
        expect(visitor.status).to_have_value("Stopped.")


def test_stop_frees_the_server_in_the_middle_of_decoding(visit, mini):
    chunks, pressed = [], threading.Event()

    def hold_the_first_chunk(module, arguments):
        is_clip = arguments[0].shape[2] > 1  # A preview is one frame.
        if is_clip:
            chunks.append(pressed.wait(60))

    visitor = visit()
    visitor.show("Video")
    with mini.vae.decoder.mid_block.attentions[0].register_forward_pre_hook(hold_the_first_chunk):
        visitor.start(Steps=1, Frames=17, Width=192, Height=192)  # three chunks
        expect(visitor.status).to_have_value("Decoding")
        visitor.button("Stop").click()
        expect(visitor.status).to_have_value("Stopped.")
        pressed.set()
        until(lambda: not mini.transformer.weights_lock.in_use)
    assert chunks == [True]


def test_a_value_past_a_limit_is_named_at_once_in_the_pages_words(visit):
    visitor = visit()
    notice = visitor.tab.locator(".omni-notice")
    for name, value, message in [
        ("Width", 160, "not made for other sizes than 128x128"),
        ("Width", 70, "Width should be a multiple of 8"),
        ("Width", 99999, "this demo allows 36,864, such as 192×192"),
    ]:
        visitor.number(name).fill(str(value))
        expect(notice).to_contain_text(message)
    visitor.start(Width=128, Steps=99999)
    expect(visitor.status).to_have_value("That is 99,999 steps, and this demo allows 5,000.")
    expect(visitor.button("Generate")).to_be_enabled()


def test_each_of_four_pictures_downloads_under_its_own_seed(visit, mini, tmp_path):
    visitor = visit()
    visitor.draw(Seed=2_000_000_000, Images=4)
    path = visitor.download(2_000_000_002, tmp_path)
    assert path.name == "seed-2000000002.png" and read_metadata(path)["settings"]["seed"] == 2_000_000_002
    assert_same(Image.open(path), mini("a green cone", seed=2_000_000_002, num_inference_steps=2).images[0])


def test_the_prompt_and_the_results_outlast_a_lost_connection(visit):
    visitor = visit()
    visitor.draw("a red cube")
    visitor.page.context.set_offline(True)
    visitor.start("a blue cone", Steps=3)
    expect(visitor.page.get_by_text(re.compile("Connection", re.IGNORECASE)).first).to_be_visible()
    with visitor.page.expect_navigation():
        visitor.page.context.set_offline(False)
    expect(visitor.prompt).to_have_value("a blue cone")
    expect(visitor.number("Steps")).to_have_value("3")
    expect(visitor.results).to_have_attribute("src", re.compile("seed-7.png"))
    visitor.draw(Seed=8)


def test_dark_mode_and_a_screen_reader(visit):
    visitor = visit(390, 760, color_scheme="dark")
    box = visitor.tab.get_by_role("checkbox", name="Expand the prompt")
    border, background = (
        sum(map(int, re.findall(r"\d+", box.evaluate(f"box => getComputedStyle(box).{name}"))[:3]))
        for name in ("borderColor", "backgroundColor")
    )
    assert border - background > 3 * 80
    box.check()
    visitor.draw("a red cube", Seed=2_000_000_000, Images=2)
    expect(visitor.tab.get_by_role("textbox", name="Expanded caption").first).to_have_value(re.compile("red cube"))
    expect(visitor.results.first).to_have_attribute("alt", re.compile("red cube"))
    expect(visitor.page.get_by_role("button", name="Share")).to_have_count(0)
    label = visitor.tab.locator("figcaption b", has_text="Seed 2000000001")
    assert label.evaluate("label => label.scrollWidth <= label.clientWidth")


def test_earlier_results_adapters_reuse_restore_and_animate(visit, mini, tmp_path):
    visitor = visit()
    visitor.tab.get_by_role("checkbox", name="style").check()
    visitor.draw("a red cube", Seed=1, Guidance=3)
    adapted = visitor.download(1, tmp_path)
    expected = mini("a red cube", seed=1, num_inference_steps=2, guidance_scale=3, lora={"style": 1})
    assert_same(Image.open(adapted), expected.images[0])
    visitor.tab.get_by_role("checkbox", name="style").uncheck()
    visitor.draw("a blue cone", Seed=2, Guidance=2)

    visitor.button("Show the result with seed 1").click()
    visitor.button("Reuse the settings, seed 1").click()
    expect(visitor.status).to_have_value("The settings are restored.")
    expect(visitor.prompt).to_have_value("a red cube")
    expect(visitor.number("Guidance")).to_have_value("3")
    expect(visitor.tab.get_by_role("checkbox", name="style")).to_be_checked()

    visitor.button("Animate").click()
    expect(visitor.page.locator("#video-prompt")).to_be_visible()
    expect(visitor.tab.locator(".image-frame img")).to_be_visible()

    (saved,) = mini("a yellow sphere", seed=9, num_inference_steps=1, flow_shift=2).save(tmp_path / "mine.jpg")
    visitor.upload("Restore the settings", "mine.jpg", saved.read_bytes())
    expect(visitor.status).to_have_value(re.compile("except for these.*: flow_shift.$"))
    expect(visitor.page.locator("#image-prompt textarea")).to_have_value("a yellow sphere")
    visitor.upload("Restore the settings", "other.png", encoded(Image.new("RGB", (8, 8)), "PNG"))
    expect(visitor.status).to_have_value(re.compile("That file holds no settings"))


def test_a_result_is_painted_over_and_redrawn(visit, tmp_path):
    visitor = visit(1280, 1100)
    visitor.draw("a red cube on the left", Steps=8)
    original = np.array(Image.open(visitor.download(7, tmp_path)))
    visitor.button("Edit this picture").click()
    canvas = visitor.tab.locator("#edit-brush canvas").first
    expect(canvas).to_be_visible()
    visitor.start("a blue sphere")
    expect(visitor.status).to_have_value(re.compile("Paint over a part of it, or lower Strength"))

    visitor.tab.get_by_role("button", name="Brush", exact=True).click()
    canvas.scroll_into_view_if_needed()
    box, mouse = canvas.bounding_box(), visitor.page.mouse
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    mouse.move(x + 20, y)
    mouse.down()
    mouse.move(x + 40, y + 20, steps=5)
    mouse.up()
    visitor.draw("a blue sphere", Seed=8)
    is_same = (np.array(Image.open(visitor.download(8, tmp_path))) == original).all(2)
    assert is_same[:, :32].all() and not is_same[:, 64:].all()


def test_a_clip_is_extended(visit, tmp_path):
    visitor = visit()
    visitor.show("Video")
    visitor.draw("a green cone moving left", Frames=5)
    visitor.number("Seed").fill("8")
    visitor.button("Extend this clip").click()
    expect(visitor.status).to_have_value(re.compile("Seed 8"))
    longer = visitor.download(8, tmp_path)
    assert len(read_clip(longer)) == 8
    assert read_metadata(longer)["settings"]["video"] == "<not from a file>"
