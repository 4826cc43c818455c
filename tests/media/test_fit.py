"""Fitting a frame to the output's size."""

import pytest
from PIL import Image, ImageDraw

from omni_pipelines.media.fit import fit, fit_as_diffusers_video
from omni_pipelines.media.read import read_image


@pytest.mark.parametrize("method", [fit, fit_as_diffusers_video])
@pytest.mark.parametrize("size", [(48, 96), (96, 48), (200, 320)])
def test_a_circle_stays_round(method, size):
    image = Image.new("RGB", (120, 120))
    ImageDraw.Draw(image).circle((60, 60), 20, "white")
    circle = method(read_image(image), *size)[0] > 127
    assert circle.shape == size
    assert abs(circle.any(0).sum() - circle.any(1).sum()) <= 1 and circle[size[0] // 2, size[1] // 2]
