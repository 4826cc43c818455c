from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager


@pytest.fixture(scope="module")
def kernel():
    """One for all, so that torch is imported once."""
    (manager := KernelManager(client_class="jupyter_client.AsyncKernelClient")).start_kernel()
    yield manager
    manager.shutdown_kernel(now=True)


def pictures(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in data or "base64," in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_it_runs_and_shows_what_the_committed_one_shows(path, kernel, tmp_path):
    notebook = nbformat.read(path, 4)
    committed = pictures(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(f"%reset -f\n%cd {tmp_path}"))
    assert pictures(nbclient.execute(notebook, km=kernel)) == committed > 0
    assert path.stat().st_size < 300_000
