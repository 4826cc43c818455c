"""The contact sheet in Chromium."""

from omni_pipelines.apps.batch.store.sheet import contact_sheet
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
