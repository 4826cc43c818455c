"""One server for the tests of images and of videos."""

import pytest

from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import load
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.serving import serving


@pytest.fixture(scope="package")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_clip(folder / "clip.mp4", smooth_frames(9))
    return folder


@pytest.fixture(scope="package")
def nano(folder_of):
    pipe = load(folder_of("nano"))
    pipe.load_lora_weights(random_adapter(0), "style")
    pipe.set_adapters([])
    return pipe


@pytest.fixture(scope="package")
def client(nano, media):
    with serving(nano, allowed_local_media_path=media) as running:
        yield running
