"""What mini makes of images and videos that it is given, by its scorer."""

from dataclasses import replace

import torch

from mini.scenes import Scene, Solid, draw, moved
from mini.scorer import follows, look, shows
from omni_pipelines import Cosmos3VideoPipeline

FOUR = {"seed": 0, "num_images_per_prompt": 4, "output_type": "pt"}


def test_inpainting_adds_the_named_solid_and_leaves_the_other(ours):
    cube, sphere = Solid("cube", "red", 32, 100, 21, 30), Solid("sphere", "blue", 96, 100, 21)
    image, mask = draw(Scene("white", (cube,))), torch.zeros(128, 128)
    mask[48:120, 64:] = 1
    prompt = "A red cube on the left and a blue sphere on the right of a white table"
    for result in ours("mini")(prompt, image=image, mask_image=mask, **FOUR).images:
        assert shows(result, Scene("white", (cube, sphere)))
        assert torch.allclose(result[..., :64], image[..., :64], atol=1e-6)


def test_image_to_image_keeps_the_layout_and_changes_the_colour(ours):
    """The prompt names neither the table nor the cube's size, depth and turn, so only the image can give them."""
    cube = Solid("cube", "red", 96, 104, 28, 60)
    wanted = draw(Scene("wooden", (replace(cube, colour="blue"),)))
    image = draw(Scene("wooden", (cube,)))

    def distances(strength):
        results = ours("mini")("A blue cube on the right", image=image, strength=strength, **FOUR).images
        assert all([(seen.colour, seen.shape) for seen in look(result)] == [("blue", "cube")] for result in results)
        return (results - wanted).abs().mean((1, 2, 3))

    assert distances(0.5).max() < 0.02 < distances(1).mean()


def test_an_extended_video_goes_on_moving_with_no_jump(ours):
    scene = Scene("wooden", (Solid("sphere", "blue", 32, 96, 24),))
    opening = torch.stack([draw(moved(scene, "right", frame)) for frame in range(3)])
    videos, prompt = ours("mini", Cosmos3VideoPipeline), "A blue sphere moving right on a wooden table"
    (frames,) = videos.extend(opening, prompt, num_frames=6, seed=0, output_type="pt").frames
    steps = torch.tensor([look(frame)[0].x for frame in frames]).diff()
    assert follows(frames, scene, "right") and len(frames) == 9
    assert (steps - 8).abs().max() <= 2
