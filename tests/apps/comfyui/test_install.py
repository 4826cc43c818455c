import runpy

import pytest

from omni_pipelines.apps.cli import main


@pytest.fixture
def home(tmp_path, monkeypatch):
    """ComfyUI's folder, and the package by which its Python is known."""
    (tmp_path / "Comfy UI/custom_nodes").mkdir(parents=True)
    (tmp_path / "torchsde.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path / "Comfy UI"


def test_the_pack_exports_the_nodes_and_a_second_run_keeps_edited_examples(home, comfy):
    pack = home / "custom_nodes/omni-cosmos3"
    assert main(["comfyui", str(home)]) == 0
    assert runpy.run_path(pack / "__init__.py")["NODE_CLASS_MAPPINGS"]["OmniCosmos3Image"] is comfy.node("Image")
    assert (home / "models/cosmos3").is_dir()

    image, video = sorted(pack.glob("example_workflows/*.json"))
    image.write_text("mine")
    video.unlink()
    assert main(["comfyui", str(home)]) == 0
    assert image.read_text() == "mine" and video.exists()


def test_what_it_refuses(home, capsys, monkeypatch):
    assert main(["comfyui", str(home.parent)]) == 1
    assert "has no custom_nodes" in capsys.readouterr().err

    theirs = home / "custom_nodes/omni-cosmos3/__init__.py"
    theirs.parent.mkdir()
    theirs.write_text("theirs")
    assert main(["comfyui", str(home)]) == 1
    assert "Move it away" in capsys.readouterr().err and theirs.read_text() == "theirs"

    monkeypatch.setattr("omni_pipelines.apps.comfyui.install.find_spec", lambda name: None)
    assert main(["comfyui", str(home)]) == 1
    assert "not the Python that runs ComfyUI" in capsys.readouterr().err
