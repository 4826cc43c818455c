import pytest

from tests.helpers.comfy import comfyui


@pytest.fixture
def comfy(tmp_path):
    for name in ("cosmos3", "loras"):
        (tmp_path / name).mkdir()
    with comfyui(tmp_path) as comfy:
        yield comfy


@pytest.fixture
def nano(comfy, folder_of, tmp_path):
    """A loader's output for the Nano-shaped checkpoint."""
    (tmp_path / "cosmos3/tiny").symlink_to(folder_of("nano"))
    return comfy.run("Loader", name="tiny")
