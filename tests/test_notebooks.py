"""The notebooks run in a real Jupyter kernel, on mini with fewer steps."""

from pathlib import Path

import nbformat
import pytest
from jupyter_client import BlockingKernelClient

from tests.helpers.manual import write_quick_mini
from tests.helpers.processes import running

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    client = BlockingKernelClient(connection_file=str(tmp_path_factory.mktemp("kernel") / "kernel.json"))
    client.write_connection_file()
    with running("ipykernel_launcher", "-f", client.connection_file):
        client.start_channels(hb=False)
        client.wait_for_ready(timeout=400)
        yield client
        client.stop_channels()


def count_images(outputs):
    shown = [output.get("data", {}) for output in outputs]
    return sum("image/png" in data or "base64," in data.get("text/html", "") for data in shown)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_what_the_committed_one_shows(path, kernel, tmp_path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    write_quick_mini(tmp_path / "mini", image_steps=5)
    messages = []
    for code in [f"%reset -f\n%matplotlib inline\n%cd {tmp_path}", *(cell.source for cell in cells)]:
        reply = kernel.execute_interactive(code, output_hook=messages.append, timeout=400)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

    committed = count_images(output for cell in cells for output in cell.outputs)
    assert count_images(message["content"] for message in messages) == committed > 0
    assert path.stat().st_size < 300_000
