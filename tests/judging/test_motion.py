"""Invented motion, against a version in SciPy."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from omni_pipelines import ArgumentError, Judge
from tests.helpers.media import write_clip


def squares(*rows, frames=6, scale=1):
    """In each of these rows, a square moves right."""
    video = np.full((frames, 96, 96), 40, np.uint8)
    for frame in range(frames):
        for row in rows:
            video[frame, row : row + 12, 8 + 9 * frame : 20 + 9 * frame] = 220
    return [Image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)).convert("RGB") for frame in video]


def naive_score(video, source):
    def moving(frames):
        changes = np.abs(np.diff([np.asarray(frame.convert("L"), float) for frame in frames], axis=0))
        blurred = ndimage.gaussian_filter(changes, 1.4, radius=3, axes=(1, 2))
        return ndimage.binary_opening(blurred > 10, np.ones((1, 3, 3)))

    far = np.stack([ndimage.distance_transform_edt(~mask) > 7 for mask in moving(source)])
    return 1 - (moving(video) & far).sum() / moving(video).sum()


@pytest.mark.parametrize(("rows", "about"), [((10,), 1), ((15,), 1), ((24,), 0.55), ((10, 60), 0.5), ((60,), 0)])
def test_it_scores_the_share_of_the_motion_that_the_source_has(rows, about):
    video, source = squares(*rows), squares(10)
    (score,) = Judge.from_pretrained("motion")([video], "", sources=[source])
    assert score == pytest.approx(naive_score(video, source), abs=0.01) == pytest.approx(about, abs=0.1)


def test_a_source_file_may_be_larger_and_longer(tmp_path):
    write_clip(tmp_path / "source.mp4", squares(10, frames=8, scale=2))
    videos = [squares(10), squares(10, 60), squares()]
    scores = Judge.from_pretrained("motion")(videos, "", sources=tmp_path / "source.mp4")
    assert scores == pytest.approx([1, 0.5, 1], abs=0.01)


@pytest.mark.parametrize(
    ("sample", "source", "message"),
    [
        (squares(1), None, "this sample has none"),
        (squares(1)[0], squares(1), "is for videos"),
        (squares(1), squares(1, frames=3), "only 3 frames of the source for a video of 6"),
    ],
)
def test_what_cannot_be_compared_is_an_error(sample, source, message):
    with pytest.raises(ArgumentError, match=message):
        Judge.from_pretrained("motion")([sample], "", sources=[source])
