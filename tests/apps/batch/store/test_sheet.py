"""The contact sheet."""

from html.parser import HTMLParser

from playwright.sync_api import expect

from omni_pipelines import render_batch
from tests.helpers.batches import (
    GRID,
    SMALL,
)
from tests.helpers.browser import chromium


def test_progress_is_called_after_each_job_and_the_sheet_keeps_up(nano, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_pipelines.apps.batch.store.records._PUBLISHING_SHARE", 1)
    seen = []

    def note(result):
        is_on_sheet = f'src="{result.job.name}"' in (tmp_path / "index.html").read_text()
        seen.append(
            (result.done, result.total, [path.exists() for path in result.files], is_on_sheet, bool(result.error))
        )

    jobs = [{"prompt": "a", **SMALL}, {"prompt": "b", **SMALL, "width": 30}, {"prompt": "c", **SMALL}]
    render_batch(jobs, tmp_path, nano, batch_size=1, progress=note)
    assert [done for done, *_ in seen] == [1, 2, 3]
    assert sorted(row[1:] for row in seen) == [(3, [], False, True), (3, [True], True, False), (3, [True], True, False)]


def test_the_sheet_in_a_browser(nano, tmp_path):
    long = {"prompt": "<b>word</b> " * 200 + "the end", **SMALL}
    render_batch([GRID, long, {"prompt": "a video", "frames": 5, **SMALL}], tmp_path, nano)
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "index.html").as_uri())
        expect(page.get_by_role("heading")).to_have_text("14 done")
        page.wait_for_function("document.querySelector('img').naturalWidth === 32")
        page.get_by_label("Filter").fill("shape=cone RED")
        expect(page.locator("figure")).to_have_count(2)
        page.reload()
        expect(page.locator("figure")).to_have_count(2)
        page.get_by_label("Filter").fill('"the end"')
        expect(page.locator("figure")).to_contain_text(long["prompt"])
        page.get_by_label("Filter").fill("video")
        page.wait_for_function("document.querySelector('video').videoWidth === 32")


def test_the_contact_sheet_keeps_prompts_as_text(pipe, tmp_path):
    prompt = '"><script>alert(1)</script> & co'
    render_batch([{"name": "a#b '%", "prompt": prompt, **SMALL}], tmp_path, pipe)
    tags, texts, parser = {}, [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.update({tag: dict(attributes)}),
        texts.append,
    )
    parser.feed((tmp_path / "index.html").read_text())
    assert "alert(1)" not in texts and prompt in texts and tags["img"]["src"] == "a%23b%20%27%25.png"
