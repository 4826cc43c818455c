"""The contact sheet in Chromium."""

import subprocess

from playwright.sync_api import expect

from omni_pipelines import render_batch
from omni_pipelines.apps.batch.store.sheet import contact_sheet
from omni_pipelines.apps.cli import main
from tests.helpers.batches import A, Scripted, indexed
from tests.helpers.browser import chromium


def test_the_contact_sheet_is_filtered_by_whole_words_and_exact_labels(tmp_path):
    jobs = {
        "a": ("A red cube", {"size": 1, "style": "oil"}),
        "b": ("A tired cat, (C++)", {"size": 10, "style": "oil paint"}),
        "c": ("Un café rouge, size=1", {"fontsize": 1}),
        "d": ("红色的立方体", {}),
    }
    entries = [
        {"file": f"{name}.png", "status": "done", "seed": 0, "settings": {"prompt": prompt}, "labels": labels}
        for name, (prompt, labels) in jobs.items()
    ]
    (tmp_path / "index.html").write_text("".join(contact_sheet(entries)), encoding="utf-8")
    found = {"RED": "a", "re": "", "caf": "", "café": "c", "(c++)": "b", "立方体": "d", '"red cube"': "a"}
    found |= {"size=1": "a", "style=oil": "a", 'style="oil paint"': "b", "oil": "ab", "done b.png": "b"}
    with chromium() as browser, browser.new_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        for query, names in found.items():
            page.get_by_label("Filter").fill(query)
            assert "".join(text[0] for text in page.locator("figure small").all_text_contents()) == names, query


def test_scores_are_sorted_and_counted_and_ticks_make_a_command(nano, tmp_path):
    out = tmp_path / "Bob's $HOME #1"
    jobs = [A | {"name": name} for name in ("a", "b `é`", "c", "d")]
    judge = Scripted(0.92, 0.62, 0.12, 0.22, 1, 0.32)
    render_batch(jobs, out, nano, judge=judge, min_score=0.5, attempts=2)
    with chromium() as browser, browser.new_context(permissions=["clipboard-read"]) as context:
        page = context.new_page()
        page.goto((out / "index.html").as_uri())
        expect(page.get_by_role("heading")).to_have_text("3 done, 1 rejected")
        scores = page.locator("figure b")
        expect(scores).to_have_text(["0.62", "0.92", "1", "0.22", "0.32", "0.12"])
        page.wait_for_function("[...document.images].every(image => image.naturalWidth === 32)")
        page.get_by_label("Order").select_option("Highest score first")
        expect(scores).to_have_text(["1", "0.92", "0.62", "0.32", "0.22", "0.12"])
        expect(page.get_by_title("0.1 to 0.15: 0 kept, 1 rejected")).to_be_visible()

        page.get_by_title("0.95 to 1: 1 kept, 0 rejected").click()
        page.get_by_label("Reject").check()
        page.get_by_label("Filter").fill("score<0.9 done")
        page.get_by_label("Reject").check()
        page.get_by_role("button", name="Copy").click()
        command = page.evaluate("navigator.clipboard.readText()")

    shell = f"omni() {{ printf '%s\\n' \"$@\"; }}; {command}"
    assert main(subprocess.check_output(["sh", "-c", shell], text=True).splitlines()) == 0
    assert indexed(out) == {"a.png": 0.92}
