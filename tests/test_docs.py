"""The docs' `python` blocks run, each page's in order. `py` blocks need the published weights."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    page: re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    for page in (
        "README.md",
        "docs/pipelines.md",
        "docs/diffusers.md",
        "docs/caches.md",
        "docs/batch.md",
        "docs/text.md",
    )
}


@pytest.mark.parametrize("page", BLOCKS)
def test_examples_run_and_write_a_picture(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(BLOCKS[page]), {})
    assert list(tmp_path.glob("*.png"))
