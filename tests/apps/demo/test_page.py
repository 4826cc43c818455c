"""The demo in Chromium, as a visitor uses it."""

import io
import re
import threading

import numpy as np
import pillow_heif
import pytest
import torch
from diffusers import SeaCacheConfig
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file

from omni_pipelines import Cosmos3ImagePipeline, Cosmos3VideoPipeline, DemoLimits, build_demo, read_metadata
from tests.helpers.browser import chromium
from tests.helpers.checkpoints import quiet
from tests.helpers.demo import Visitor, assert_same, client_of, launched
from tests.helpers.media import read_clip
from tests.helpers.serving import until
from tests.helpers.step_plans import SIZE, fitted

ENDLESS = 5000  # steps
PHONE = (390, 760)
RESTORED = "The settings are restored."
SIGN_IN = {"username": "ann", "password": "secret"}
COUNT_SHOWN_IMAGES = """() => {
    window.shownImages = 0;
    document.querySelector(".stage").addEventListener("load", () => shownImages++, {capture: true});
}"""


class Guardrail:
    """It lets everything pass, unless a test says otherwise."""

    refused_word, refuses_results = None, False

    def check_text_safety(self, prompt):
        return self.refused_word not in prompt.split()

    def check_video_safety(self, frames):
        return None if self.refuses_results else frames


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    """It has an adapter that is loaded but not active. That has no name, so the page calls it after its file."""
    pipe, generator = quiet(Cosmos3ImagePipeline.from_pretrained("mini")), torch.Generator().manual_seed(0)
    shapes = {"A": (2, 160), "B": (128, 2)}
    tensors = {
        f"layers.0.self_attn.add_q_proj.lora_{x}.weight": torch.randn(shapes[x], generator=generator) for x in "AB"
    }
    save_file(tensors, file := tmp_path_factory.mktemp("adapter") / "style.safetensors")
    pipe.load_lora_weights(file)
    pipe.set_adapters([])
    return pipe


@pytest.fixture(scope="module")
def demo(mini):
    """The address."""
    app = build_demo(mini, limits=DemoLimits(max_pixels=192 * 192, max_frames=17, max_steps=ENDLESS))
    with launched(app, auth=tuple(SIGN_IN.values())) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    """The tests share one page of one profile, which halves the time that Gradio's scripts take to start."""
    expect.set_options(timeout=60_000)
    with chromium() as program:
        yield program.new_context()


@pytest.fixture
def visit(browser, demo):
    page = browser.pages[0] if browser.pages else browser.new_page()
    requested, addresses = [], [demo]

    def note(request):
        requested.append(request.url)

    def open_page(width=1280, height=720, address=demo, color_scheme="light"):
        addresses.append(address)
        browser.request.post(f"{demo}login", form=SIGN_IN)
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=color_scheme)
        page.goto(f"{address}robots.txt")
        page.evaluate("sessionStorage.clear()")  # It has all that the demo remembers.
        page.goto(address)
        return Visitor(page)

    page.on("request", note)
    yield open_page
    browser.set_offline(False)
    if not page.is_closed():
        page.unroute_all(behavior="ignoreErrors")
        page.goto(f"{demo}robots.txt")  # Leaving ends any render.
        page.remove_listener("request", note)
    assert not [url for url in requested if not url.startswith((*addresses, "data:", "blob:"))]


def expire(cache_folder, name):
    files = list(cache_folder.glob(f"*/{name}"))
    assert files
    for file in files:
        file.unlink()


def plain_png(width=128, height=128):
    return encoded(Image.new("RGB", (width, height), (100, 100, 100)), "PNG")


def encoded(image, kind):
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def test_a_first_frame_that_is_damaged_heic_or_16_bit(visit, tmp_path):
    pillow_heif.register_heif_opener()
    visitor, grey = visit(), Image.fromarray(np.full((128, 128), 100 * 257, np.uint16))
    visitor.show("Video")
    visitor.upload("First frame", "a.png", encoded(grey, "PNG")[:-60])
    expect(visitor.status).to_have_value(re.compile("Image: that file is damaged"))
    expect(visitor.page.locator("[aria-live]", has_text="damaged").first).to_be_visible()
    visitor.start(Frames=3)
    expect(visitor.status).to_have_value(re.compile("Image: that file is damaged"))

    files = {"a.heic": encoded(Image.new("RGB", (128, 128), (100,) * 3), "HEIF"), "b.png": encoded(grey, "PNG")}
    for seed, (name, data) in enumerate(files.items()):
        visitor.upload("First frame", name, data)
        expect(visitor.tab.locator(".image-frame img")).to_be_visible()
        visitor.draw(Seed=seed, Frames=3)
        assert abs(read_clip(visitor.download(seed, tmp_path))[0].mean() - 100) < 12
    visitor.page.wait_for_function("document.querySelector('.stage video').currentTime > 0")


@pytest.mark.parametrize(("width", "height"), [(390, 760), (1280, 720), (1920, 1080)])
def test_progress_and_then_the_whole_image_are_in_view(visit, width, height):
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
        is_video = arguments[0].shape[2] > 1  # A preview is one frame.
        if is_video:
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
        visitor.field(name).fill(str(value))
        expect(notice).to_contain_text(message)
    visitor.start(Width=128, Steps=99999)
    expect(visitor.status).to_have_value("That is 99,999 steps, and this demo allows 5,000.")
    expect(visitor.button("Generate")).to_be_enabled()


def test_each_of_four_images_downloads_under_its_own_seed(visit, mini, tmp_path):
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
    expect(visitor.field("Steps")).to_have_value("3")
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
    expected = mini("a red cube", seed=1, num_inference_steps=2, guidance_scale=3, lora={"default_0": 1})
    assert_same(Image.open(adapted), expected.images[0])
    visitor.tab.get_by_role("checkbox", name="style").uncheck()
    visitor.draw("a blue cone", Seed=2, Guidance=2)

    visitor.button("Show the result with seed 1").click()
    visitor.button("Reuse the settings, seed 1").click()
    expect(visitor.status).to_have_value("The settings are restored.")
    expect(visitor.prompt).to_have_value("a red cube")
    expect(visitor.field("Guidance")).to_have_value("3")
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


def test_paint_is_redrawn_and_undo_and_clear_take_only_the_paint(visit, tmp_path):
    visitor = visit(1280, 1100)
    visitor.draw("a red cube on the left", Steps=8)
    original = np.array(Image.open(visitor.download(7, tmp_path)))
    visitor.button("Edit this image").click()
    visitor.paint(0.5, 0.5)
    visitor.button("Clear the paint").click()
    visitor.button("Undo").click()
    expect(visitor.tab.get_by_role("img", name="The image to edit")).to_be_visible()
    visitor.start("a blue sphere")
    expect(visitor.status).to_have_value(re.compile("Paint over a part of it, or lower Strength"))

    visitor.paint(0.7, 0.6)
    visitor.paint(0.1, 0.6)
    visitor.button("Undo").click()
    visitor.paint(0.2, 0.2)
    visitor.tab.get_by_role("checkbox", name="Eraser").check()
    visitor.paint(0.2, 0.2)
    visitor.draw("a blue sphere", Seed=8)
    is_same = (np.array(Image.open(visitor.download(8, tmp_path))) == original).all(2)
    assert is_same[:, :64].all() and is_same[:64].all() and not is_same[70:84, 84:96].all()


def test_a_large_upload_is_edited_at_the_limit(visit, tmp_path):
    visitor = visit(1280, 1100)
    visitor.show("Edit")
    visitor.upload("Image", "large.png", plain_png(1600, 900))
    visitor.paint(0.8, 0.5)
    visitor.draw(Seed=1)
    painted = Image.open(visitor.download(1, tmp_path))
    assert painted.size == (256, 144) and (np.array(painted)[:, :128] == 100).all()  # as many pixels as 192x192

    visitor.button("Clear the paint").click()
    visitor.tab.get_by_role("spinbutton", name="Strength: lower").fill("0.5")
    visitor.draw(Seed=2)
    assert Image.open(visitor.download(2, tmp_path)).size == (256, 144)


def test_extend_adds_one_chunk_when_pressed_twice_and_ignores_the_first_frame(visit, cache_folder, tmp_path):
    visitor, requests = visit(), []
    visitor.show("Video")
    visitor.draw("a green cone moving left", Frames=5)
    visitor.upload("First frame", "cut.png", plain_png()[:-40])
    expect(visitor.status).to_have_value(re.compile("damaged"))
    visitor.field("Seed").fill("8")
    visitor.page.on("request", lambda request: "queue/join" in request.url and requests.append(request.post_data))
    visitor.button("Extend this video").evaluate("button => { button.click(); button.click() }")
    expect(visitor.status).to_have_value(re.compile("Seed 8"))
    longer = visitor.download(8, tmp_path)
    assert len(read_clip(longer)) == 8 and sum("seed-7.mp4" in request for request in requests) == 1
    expect(visitor.tab.locator(".strip button")).to_have_count(2)

    expire(cache_folder, "cut.png")
    visitor.field("Seed").fill("9")
    visitor.button("Extend this video").click()
    assert len(read_clip(visitor.download(9, tmp_path))) == 11


def test_a_dropped_file_gives_the_same_result_or_the_differences_are_named(visit, mini, tmp_path):
    visitor, quick = visit(), {"prompt": "a blue cone", "num_inference_steps": 4}

    def drop(output, name):
        visitor.upload("Restore the settings", name, output.save(tmp_path / name)[0].read_bytes())

    drop(mini(**quick, generator=torch.Generator().manual_seed(1)), "generator.png")
    expect(visitor.status).to_have_value(re.compile("may differ: .*generator"))
    drop(mini(**quick, seed=1, step_cache=SeaCacheConfig(threshold=0.9)), "other-cache.png")
    expect(visitor.status).to_have_value(re.compile("may differ: step cache.$"))

    seed = 2**53 + 1
    drop(original := mini(**quick, seed=seed, step_cache="seacache"), "large-seed.png")
    expect(visitor.status).to_have_value(RESTORED)
    visitor.button("Generate").click()
    again = visitor.download(seed, tmp_path)
    assert_same(Image.open(again), original.images[0])
    assert read_metadata(again)["cache"] == original.cache

    visitor.show("Video")
    visitor.upload("First frame", "left-over.png", plain_png())
    expect(visitor.tab.locator(".image-frame img")).to_be_visible()
    drop(quiet(Cosmos3VideoPipeline.from_pipe(mini))(**quick, seed=3, num_frames=2), "from-text.mp4")
    expect(visitor.status).to_have_value(RESTORED)
    visitor.button("Generate").click()
    assert np.array_equal(read_clip(visitor.download(3, tmp_path)), read_clip(tmp_path / "from-text.mp4"))


def test_a_render_that_a_reload_ends_is_said_to_be_stopped_in_its_own_tab(visit, mini):
    visitor = visit()
    visitor.show("Video")
    visitor.start(Steps=ENDLESS, Frames=2)
    expect(visitor.status).to_have_value(re.compile("Step"))
    visitor.page.reload()
    expect(visitor.page.locator("#video-prompt")).to_be_visible()
    expect(visitor.status).to_have_value(re.compile("The render was stopped"))
    until(lambda: not mini.transformer.weights_lock.in_use)
    visitor.draw(Frames=2)


def test_a_render_whose_connection_breaks_is_said_to_be_stopped(visit, mini):
    def break_once_it_runs(route):
        until(lambda: mini.transformer.weights_lock.in_use)
        route.abort("internetdisconnected")

    visitor = visit()
    visitor.prompt.fill("a red cube")
    visitor.field("Steps").fill(str(ENDLESS + 1))
    expect(visitor.tab.locator(".omni-notice")).to_contain_text("steps")
    visitor.field("Steps").fill(str(ENDLESS))
    expect(visitor.tab.locator(".omni-notice")).to_be_empty()  # Gradio has closed its stream, and opens a new one.
    visitor.page.route("**/queue/data*", break_once_it_runs, times=1)
    visitor.button("Generate").click()
    expect(visitor.status).to_have_value(re.compile("The render was stopped"))
    until(lambda: not mini.transformer.weights_lock.in_use)


def test_an_expired_first_frame_or_sign_in_says_what_to_do(visit, cache_folder):
    visitor = visit()
    visitor.show("Video")
    visitor.upload("First frame", "old.png", plain_png())
    visitor.draw(Frames=3)
    expire(cache_folder, "old.png")
    visitor.button("Generate").click()
    expect(visitor.status).to_have_value("The uploaded file has expired. Upload it again, or remove it.")

    visitor.page.context.clear_cookies()
    for button in ("Generate", "Extend", "Reuse"):
        visitor.status.evaluate("box => { box.value = ''; box.dispatchEvent(new Event('input')) }")
        visitor.button(button).click()
        expect(visitor.status).to_have_value(re.compile("sign in again"))
        expect(visitor.button("Generate")).to_be_enabled()


def test_the_api_takes_an_adapter_by_the_name_on_the_page(visit, demo):
    label = visit().tab.get_by_test_id("checkbox-group").inner_text().strip()
    with client_of(demo, auth=tuple(SIGN_IN.values())) as client:
        video, *_ = client.predict(prompt="a", adapters=[label], num_frames=2, num_inference_steps=1, api_name="/video")
    assert label == "style" and [adapter["weight"] for adapter in read_metadata(video)["adapters"]] == [1]


def test_capitals_do_not_change_the_subject_of_an_expanded_prompt(visit):
    visitor = visit()
    visitor.tab.get_by_role("checkbox", name="Expand the prompt").check()
    captions = []
    for seed, prompt in enumerate(["a purple cylinder", "A Purple Cylinder", "A PURPLE CYLINDER"]):
        visitor.draw(prompt, Seed=seed, Steps=1)
        captions.append(visitor.tab.get_by_role("textbox", name="Expanded caption").input_value())
    assert all("purple cylinder" in caption for caption in captions)


def test_on_a_phone_the_confirmation_of_a_restore_is_in_view(visit, tmp_path):
    visitor = visit(*PHONE)
    visitor.draw(Images=4)
    saved = visitor.download(7, tmp_path).read_bytes()
    visitor.scroll_to_top(visitor.button("Reuse the settings, seed 10"))
    expect(visitor.status).not_to_be_in_viewport()
    visitor.button("Reuse the settings, seed 10").click()
    expect(visitor.status).to_have_value(RESTORED)
    expect(visitor.status).to_be_in_viewport(ratio=0.99)

    visitor.scroll_to_top(visitor.tab.get_by_text("Restore the settings"))
    expect(visitor.status).not_to_be_in_viewport()
    visitor.upload("Restore the settings", "mine.png", saved)
    expect(visitor.field("Seed")).to_have_value("7")
    expect(visitor.status).to_be_in_viewport(ratio=0.99)


def test_an_earlier_result_shows_its_own_seed_or_that_it_has_expired(visit, cache_folder):
    visitor = visit()
    for seed in (41, 42, 43):
        visitor.draw(Seed=seed, Steps=1)
    visitor.button("Show the result with seed 42").click()
    expect(visitor.status).to_have_value(re.compile("Seed 42"))

    expire(cache_folder, "seed-41.png")
    visitor.button("Show the result with seed 41").click()
    expect(visitor.tab.locator(".stage")).to_contain_text("This result has expired")
    expect(visitor.tab.locator(".stage :is(img, a, button)")).to_have_count(0)
    expire(cache_folder, "seed-43.png")
    visitor.page.reload()
    expect(visitor.tab.locator(".strip button")).to_have_text(["Expired", "", "Expired"])


def test_the_keyboard_keeps_its_place(visit):
    visitor = visit()
    keyboard = visitor.page.keyboard
    visitor.field("Steps").fill(str(ENDLESS))
    visitor.prompt.fill("a red cube")
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(visitor.status).to_have_value(re.compile("Step"))
    expect(visitor.button("Generate")).to_be_focused()
    keyboard.press("Enter")  # This starts no second render.
    keyboard.press("Tab")
    keyboard.press("Enter")
    expect(visitor.status).to_have_value("Stopped.")
    expect(visitor.button("Stop")).to_be_focused()

    visitor.field("Steps").fill("1")
    visitor.button("Generate").press("Enter")
    expect(visitor.results).to_be_visible()
    expect(visitor.button("Generate")).to_be_focused()
    visitor.button("Animate").press("Enter")
    expect(visitor.page.locator("#video-generate")).to_be_focused()


def test_a_file_error_is_a_sentence_without_a_path(visit, monkeypatch, tmp_path):
    def save_to_a_missing_folder(*_):
        (tmp_path / "gone" / "result.png").write_bytes(b"")

    visitor = visit()
    visitor.upload("Restore the settings", "my notes (1).txt", b"These are notes.")
    expect(visitor.status).to_have_value(re.compile(r"^That file is damaged, or is no [\w ,]+\.$"))
    monkeypatch.setattr("omni_pipelines.apps.demo.tab.save_samples", save_to_a_missing_folder)
    visitor.start()
    expect(visitor.status).to_have_value(re.compile(r"^The server could not read or write a file[^/\d]+$"))


def test_a_guardrail_that_refuses_lets_nothing_be_seen(visit, mini, cache_folder):
    guardrail = Guardrail()
    with launched(build_demo(Cosmos3ImagePipeline.from_pipe(mini, safety_checker=guardrail))) as address:
        visitor = visit(address=address)
        visitor.page.evaluate(COUNT_SHOWN_IMAGES)
        guardrail.refused_word = "cone"
        visitor.start("a green cone")
        expect(visitor.status).to_have_value(re.compile("The safety checker refused the prompt"))
        guardrail.refuses_results = True
        visitor.start("a red cube", Seed=51, Steps=30)
        expect(visitor.status).to_have_value("The safety checker refused the result.")
        assert visitor.page.evaluate("shownImages") == 0 and not list(cache_folder.glob("*/seed-51.png"))
        guardrail.refuses_results = False
        visitor.draw("a red cube", Seed=52)
        visitor.page.wait_for_function("shownImages > 0")
        visitor.page.goto(f"{address}robots.txt")  # An open page would hold up the end of its server.


def test_the_switch_of_tuned_steps_fills_in_the_steps_and_typed_ones_count(visit, mini):
    tuned = {"omni_cache": 1, "method": "steps", "settings": {"num_inference_steps": 3}}
    with launched(build_demo(mini, step_cache=tuned)) as address:
        visitor = visit(address=address)
        visitor.tab.get_by_role("checkbox", name="Step cache").check()
        expect(visitor.field("Steps")).to_have_value("3")
        visitor.draw(Steps=2)
        expect(visitor.status).to_have_value(re.compile("0 of 4 forward passes"))
        visitor.page.goto(f"{address}robots.txt")  # An open page would hold up the end of its server.


def test_the_switch_of_a_step_plan_fills_in_its_settings_and_is_only_on_its_tab(visit, mini):
    with launched(build_demo(mini, step_cache=fitted(mini, **SIZE))) as address:
        visitor = visit(address=address)
        visitor.tab.get_by_role("checkbox", name="Step cache").check()
        expect(visitor.field("Steps")).to_have_value("8")
        expect(visitor.field("Guidance")).to_have_value("3")
        visitor.draw(Steps=8)
        expect(visitor.status).to_have_value(re.compile("9 of 16 forward passes"))
        visitor.page.get_by_role("tab", name="Video").click()
        expect(visitor.page.get_by_label("Frames (")).to_be_visible()
        expect(visitor.page.get_by_role("checkbox", name="Step cache")).to_have_count(0)
        visitor.page.goto(f"{address}robots.txt")  # An open page would hold up the end of its server.
