"""`encode`, `decode` and `noise`."""

import pytest
import torch

from omni_pipelines import ArgumentError, Cosmos3VideoPipeline
from tests.helpers.media import smooth_frames

(IMAGE,), (OTHER,) = smooth_frames(1), smooth_frames(1, seed=1)
QUICK = {"num_inference_steps": 6, "seed": 0, "output_type": "pt"}


@pytest.fixture
def draw(ours):
    return lambda prompt="a cube", **arguments: ours("nano")(prompt, **QUICK | arguments)


def test_latents_go_both_ways(draw, ours):
    pipe, size = ours("nano"), {"height": 48, "width": 80}
    expected = draw(**size).images
    assert torch.equal(draw(**size, seed=None, latents=pipe.noise(0, **size)).images, expected)
    assert torch.equal(pipe.decode(draw(**size, output_type="latent").images, output_type="pt").images, expected)
    assert pipe.encode([IMAGE, OTHER]).shape == pipe.noise([1, 2], **size).shape == (2, 6, 1, 3, 5)

    videos = ours("nano", Cosmos3VideoPipeline)
    clip = videos.decode(videos.encode(smooth_frames(9)), fps=10)
    assert (len(clip.frames), len(clip.frames[0]), clip.frames[0][0].size, clip.fps) == (1, 9, (80, 48), 10)
    with pytest.raises(ValueError, match=r"\[batch, 6, frames"):
        pipe.decode(expected)


def test_a_videos_noise_is_that_of_its_call(ours):
    videos, size = ours("nano", Cosmos3VideoPipeline), {"height": 32, "width": 48, "num_frames": 5}
    call = {"negative_prompt": "", "num_inference_steps": 1, "output_type": "latent", **size}
    expected = videos(["a", "b"], seed=[3, 9], **call).frames
    assert torch.equal(videos(["a", "b"], latents=videos.noise([3, 9], **size), **call).frames, expected)


@pytest.mark.parametrize(
    ("method", "first", "options", "named"),
    [
        ("noise", None, {}, "seed"),
        ("noise", [], {}, "seed"),
        ("noise", 1, {"height": 40}, "height"),
        ("noise", 1, {"num_frames": 5}, "num_frames"),
        ("noise", 1, {"height": 2**16, "width": 2**16}, "width"),
        ("encode", [], {}, "media"),
        ("encode", IMAGE, {"width": 0}, "width"),
        ("encode", [IMAGE, IMAGE.resize((32, 32))], {}, "media"),
        ("decode", torch.zeros(1, 6, 1, 2, 2), {"fps": 8}, "fps"),
        ("decode", torch.zeros(1, 6, 2, 2, 2), {"fps": 0}, "fps"),
        ("decode", torch.zeros(1, 6, 1, 2, 2), {"output_type": "latent"}, "output_type"),
    ],
)
def test_a_bad_argument_is_named(ours, method, first, options, named):
    with pytest.raises(ArgumentError) as caught:
        getattr(ours("nano"), method)(first, **options)
    assert caught.value.argument == named
