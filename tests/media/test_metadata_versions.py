"""Saved settings of other versions."""

import pytest
from PIL import PngImagePlugin

from omni_pipelines import read_metadata
from tests.helpers.media import smooth_frames

FRAMES = smooth_frames(6)
IMAGE = FRAMES[0]


def test_settings_of_version_1_open_and_later_ones_are_refused(tmp_path):
    def stored(version):
        text = f'{{"omni_pipelines": {version}, "pipeline": "image", "model": "mini", "settings": {{"seed": 7}}}}'
        (chunks := PngImagePlugin.PngInfo()).add_text("omni", text)
        IMAGE.save(tmp_path / "a.png", pnginfo=chunks)
        return read_metadata(tmp_path / "a.png")

    assert stored(1)["settings"] == {"seed": 7}
    with pytest.raises(ValueError, match="Upgrade"):
        stored(3)
