"""A seed keeps giving the miniatures' released result."""

import numpy as np

from tests.release import jobs
from tests.release.records import assert_same_pixels, each_release, read


@each_release(having="pixels.npz")
def test_seeds_keep_their_images_and_videos(release):
    for name, pixels in np.load(release / "pixels.npz").items():
        assert_same_pixels(jobs.pixels_of(name), pixels, name)


@each_release(having="tokens.json")
def test_seeds_keep_their_text(release):
    released = read(release / "tokens.json")
    assert {name: jobs.tokens_of(name) for name in released} == released
