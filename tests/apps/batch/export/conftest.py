import json
import shutil

import numpy as np
import pytest

from omni_pipelines import render_batch
from tests.helpers.batches import GRID
from tests.helpers.media import smooth_frames


@pytest.fixture(scope="package")
def rendered_solids(ours, tmp_path_factory):
    folder = tmp_path_factory.mktemp("solids")
    render_batch(GRID, folder, ours("nano"), progress=False)
    return folder


@pytest.fixture(scope="package")
def rendered_episodes(ours, tmp_path_factory):
    """Two videos with given actions, of which one has more than it shows, and two with predicted ones."""
    inputs = tmp_path_factory.mktemp("inputs")
    for seed in range(2):
        smooth_frames(1, 32, 48, seed)[0].save(inputs / f"{seed}.png")
    (inputs / "moves.json").write_text(json.dumps(np.linspace(-1, 1, 80).reshape(8, 10).tolist()), encoding="utf-16")
    shared = {"domain": "umi", "steps": 1, "fps": 10}
    jobs = [
        {"name": "given", "prompt": "lift", "image": inputs / "0.png", "actions": inputs / "moves.json"},
        {"name": "cut", "prompt": "lift", "image": inputs / "1.png", "actions": inputs / "moves.json", "chunk_size": 4},
        {"name": "a/plan.v1", "prompt": "pousse le café", "image": inputs / "0.png", "chunk_size": 4},
        {"name": "long", "prompt": "push", "image": inputs / "1.png", "chunk_size": 12},
    ]
    folder = tmp_path_factory.mktemp("episodes")
    with pytest.warns(UserWarning, match="the rest is left out"):
        assert render_batch([job | shared for job in jobs], folder, ours("nano"), progress=False).failed == {}
    shutil.rmtree(inputs)
    return folder


@pytest.fixture
def solids(rendered_solids, tmp_path):
    return shutil.copytree(rendered_solids, tmp_path / "solids")


@pytest.fixture
def episodes(rendered_episodes, tmp_path):
    return shutil.copytree(rendered_episodes, tmp_path / "episodes")
