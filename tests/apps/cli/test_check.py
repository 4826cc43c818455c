import pytest

from omni_models.cosmos3 import positions
from omni_pipelines.apps.cli import main

QUICK = ["--height", "32", "--width", "32", "--steps", "4", "--repeats", "1"]


@pytest.mark.parametrize("family", ["mini", "edge", "distilled"])
def test_check_agrees(folder_of, capsys, family):
    assert main(["check", str(folder_of(family)), *QUICK]) == 0
    assert "Agrees" in capsys.readouterr().out


def test_check_notices_a_fault(folder_of, capsys, monkeypatch):
    monkeypatch.setattr(positions, "_offsets", lambda *args, right=positions._offsets: right(*args) + 1)
    assert main(["check", str(folder_of("nano")), *QUICK]) == 1
    assert "DIFFERS" in capsys.readouterr().out
