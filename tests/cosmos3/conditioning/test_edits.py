"""Redrawing and inpainting images, latents in users' hands, and sweeps."""

import numpy as np
import pytest
import torch
from PIL import Image

from omni_pipelines import Cosmos3VideoPipeline, load_jobs, read_metadata, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import assert_close, assert_differs
from tests.helpers.media import smooth_frames

(IMAGE,), (OTHER,) = smooth_frames(1), smooth_frames(1, seed=1)
MASK = np.zeros((48, 80), np.uint8)
MASK[5:30, 40:70] = 255
QUICK = {"num_inference_steps": 6, "seed": 0, "output_type": "pt"}


@pytest.fixture
def draw(ours):
    return lambda prompt="a cube", **arguments: ours("nano")(prompt, **QUICK | arguments)


def test_strength_one_is_plain_generation(draw, ours):
    assert torch.equal(draw(image=IMAGE, strength=1).images, draw(height=48, width=80).images)
    videos, clip = ours("nano", Cosmos3VideoPipeline), {"negative_prompt": "", **QUICK}
    plain = videos("a", height=48, width=80, num_frames=5, **clip)
    assert torch.equal(videos("a", video=smooth_frames(5), strength=1, **clip).frames, plain.frames)


def test_a_lower_strength_starts_from_the_noised_image(draw, ours):
    pipe, seen = ours("nano"), []
    hook = pipe.transformer.register_forward_pre_hook(lambda _, args: seen.append(args))
    result = draw(image=IMAGE, strength=0.5, sigmas=[1, 0.8, 0.6, 0.25], flow_shift=1, num_inference_steps=None)
    hook.remove()
    assert result.stats.steps == 2 and [int(timestep) for _, timestep in seen] == [600, 250]
    expected = 0.4 * pipe.encode(IMAGE) + 0.6 * pipe.noise(0, height=48, width=80)
    assert_close(seen[0][0][0].segments[0].latents, expected, 1e-6)


@pytest.mark.parametrize("size", [(80, 48), (101, 67)])
def test_pixels_away_from_the_mask_stay_exactly(draw, size):
    picture, mask = IMAGE.resize(size), np.array(Image.fromarray(MASK).resize(size, Image.Resampling.NEAREST))
    (result,) = draw(image=picture, mask_image=mask, output_type="pil").images
    is_same = (np.array(result) == np.array(picture)).all(2)
    assert is_same[mask == 0].all() and is_same[mask > 0].mean() < 0.1


def test_kept_latents_end_as_the_images_own(draw, ours):
    latents = draw(image=IMAGE, mask_image=MASK, output_type="latent").images
    assert_close(latents[..., :2], ours("nano").encode(IMAGE)[..., :2], 1e-3)


def test_an_image_with_a_hole_is_its_own_mask(draw):
    holed = Image.fromarray(np.dstack([IMAGE, 255 - MASK]))
    assert torch.equal(draw(image=IMAGE, mask_image=holed).images, draw(image=IMAGE, mask_image=MASK).images)


def test_a_mask_in_every_form(draw):
    expected = draw(image=IMAGE, mask_image=MASK).images
    for form in (MASK > 0, MASK // 255, torch.tensor(MASK) / 255, Image.fromarray(MASK).convert("1")):
        assert torch.equal(draw(image=IMAGE, mask_image=form).images, expected)


@pytest.mark.parametrize("kind", [{"height": 48, "width": 80}, {"strength": 0.7}, {"mask_image": MASK}])
@pytest.mark.parametrize("cache", [None, "seacache"])
def test_a_batch_equals_its_samples_alone(draw, kind, cache):
    shared = kind | {"step_cache": cache, "num_inference_steps": 20}
    together = draw(["a cube", "a tall cone"], image=[IMAGE, OTHER], **shared)
    assert_close(together.images[1], draw("a tall cone", image=OTHER, seed=1, **shared).images[0], 1e-5)
    assert bool(together.stats.passes_skipped) == bool(cache)


def test_images_of_two_shapes_do_not_share_one_by_chance(draw):
    with pytest.raises(ValueError, match="`image` differ in shape"):
        draw(["a", "b"], image=[IMAGE, OTHER.resize((48, 80))], strength=0.5, resolution=256)


def test_an_instruction_takes_nvidias_size_and_settings(draw):
    (settings,) = draw(image=IMAGE, num_inference_steps=1, output_type="latent").settings
    assert [settings[name] for name in ("width", "height", "guidance_scale", "flow_shift")] == [512, 288, 6, 5]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"image": IMAGE, "mask_image": MASK[:40]}, "`mask_image` is 80x40, but `image` is 80x48"),
        ({"image": IMAGE, "mask_image": 0 * MASK}, "`mask_image` marks nothing of `image`"),
        ({"image": IMAGE, "strength": 1.5}, "`strength`.*`image`"),
        ({"image": IMAGE, "strength": 0}, "`strength`.*`image`"),
        ({"image": IMAGE, "strength": 0.1}, "`strength`.*`num_inference_steps` 6"),
        ({"mask_image": MASK}, "`mask_image` needs an `image`"),
        ({"image": IMAGE, "upsample": True}, "`upsample`.*`image`"),
        ({"sigmas": [0.9, 0.5]}, "`sigmas` has 2 levels, but `num_inference_steps` is 6"),
        ({"sigmas": [0.5, 0.9]}, "`sigmas` should fall"),
    ],
)
def test_bad_combinations_are_named(draw, arguments, named):
    with pytest.raises(ValueError, match=named):
        draw(**arguments)


def test_mini_says_that_it_follows_no_instruction(ours):
    with pytest.raises(ValueError, match="has not learnt to edit by instruction"):
        ours("mini")("make it blue", image=IMAGE)


def test_flags_job_files_and_saved_settings(folder_of, draw, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    IMAGE.save("in.png")
    Image.fromarray(MASK).save("mask.png")
    model = ["-m", str(folder_of("nano"))]
    flags = ["--image", "in.png", "--mask", "mask.png", "--sigmas", "1", "0.5", "--normalize-cfg", "--seed", "0"]
    assert main(["generate", "a cube", *model, *flags, "-o", "flags.png"]) == 0
    assert main(["generate", "--from", "flags.png", *model, "-o", "again.png"]) == 0
    (tmp_path / "jobs.csv").write_text(
        "name,prompt,seed,image,mask,sigmas,normalize_cfg\njob,a cube,0,in.png,mask.png,1 5e-1,yes\n"
    )
    assert not render_batch(load_jobs("jobs.csv"), "out", folder_of("nano")).failed

    settings = {"sigmas": [1, 0.5], "normalize_cfg": True, "num_inference_steps": None, "output_type": "pil"}
    (expected,) = draw(image=IMAGE, mask_image=MASK, **settings).images
    for path in ("flags.png", "again.png", "out/job.png"):
        assert Image.open(path).tobytes() == expected.tobytes()
    assert read_metadata("again.png")["input_digests"].keys() == {"image", "mask_image"}
    assert_differs(torch.tensor(np.float32(expected)), torch.tensor(np.float32(IMAGE)))


def test_an_image_column_is_a_video_unless_the_job_says_otherwise(tmp_path):
    IMAGE.save(path := tmp_path / "in.png")
    rows = [{}, {"strength": 0.5}, {"mask": path}, {"name": "edit.png"}, {"pipeline": "image"}]
    jobs = load_jobs([{"prompt": "a", "image": path} | row for row in rows])
    assert [job.pipeline for job in jobs] == ["video", "image", "image", "image", "image"]
    clip, picture = load_jobs([{"prompt": "a"}, {"prompt": "b", "name": "b.png"}], image=path)
    assert "image" in clip.arguments and "image" not in picture.arguments
