import shutil

import pytest


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    """Makes a copy of the record the working directory, since its files name each other by relative paths."""
    folder = shutil.copytree(release, tmp_path / "copy")
    monkeypatch.chdir(folder)
    return folder
