from pathlib import Path

import nbclient
import nbformat
import pytest


def pictures(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in data or "base64," in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_it_runs_and_shows_what_the_committed_one_shows(path, tmp_path):
    notebook = nbformat.read(path, 4)
    committed = pictures(notebook)
    assert pictures(nbclient.execute(notebook, cwd=tmp_path)) == committed > 0
    assert path.stat().st_size < 300_000
