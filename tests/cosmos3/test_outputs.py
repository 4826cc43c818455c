"""Saving and showing a result."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors.torch import load_file, save_file

from omni_pipelines import (
    Cosmos3VideoPipeline,
    ImageOutput,
    VideoOutput,
)
from tests.helpers.caps import files_capped
from tests.helpers.checkpoints import assert_close, assert_differs, load

SMALL = {"prompt": "a", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 2, "output_type": "pt"}
PORTRAIT = {"height": 48, "width": 32, "num_inference_steps": 4, "output_type": "pt"}


def test_nan_in_pixels_or_audio_is_an_error_and_leaves_no_file(folder, tmp_path):
    (file,) = (folder / "vae").glob("*.safetensors")
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights["decoder.conv_out.bias"][0] = torch.inf  # which clamping would hide
    save_file(weights, file, {"format": "pt"})
    videos, out = load(folder, Cosmos3VideoPipeline), tmp_path / "out"
    clip = SMALL | {"num_frames": 5, "output_type": "pil", "save_to": out / "a.mp4"}
    frames = np.zeros((1, 2, 16, 16, 3), np.float32)
    for fails in (
        lambda: load(folder)(**SMALL),
        lambda: videos(**clip),
        lambda: ImageOutput(frames[0] + np.nan).save(out / "a.png"),
        lambda: VideoOutput([frames], torch.full((1, 2, 99), torch.nan), 8, 48000).save(out / "a.mp4"),
    ):
        with pytest.raises(FloatingPointError):
            fails()
    assert not list(out.iterdir())


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.mp4", "a.gif", "a.webp"])
def test_a_full_disk_keeps_the_old_file_and_the_result(ours, tmp_path, name):
    is_video = name in ("a.mp4", "a.gif", "a.webp")
    pipe = ours("nano", Cosmos3VideoPipeline) if is_video else ours("nano")
    result = pipe(**SMALL, **{"num_frames": 5} if is_video else {})
    (path := tmp_path / name).write_text("old")
    with files_capped(600), pytest.raises(OSError, match=f"Cannot write .*{name}"):
        result.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert result.save(path)[0].stat().st_size > 600


def draw(pipe, prompt="a cube", **arguments):
    return pipe(prompt, **PORTRAIT | arguments)


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".webp"])
def test_saved_files_hold_the_settings_that_draw_them_again(pipe, tmp_path, suffix):
    result = draw(pipe, ["a", {"subject": "赤い"}], negative_prompt="dark", guidance_interval=(400, 1000))
    paths = result.save(tmp_path / "new" / f"out{suffix}")
    assert [path.name for path in paths] == [f"out-1{suffix}", f"out-2{suffix}"]
    with Image.open(paths[1]) as image:
        record = json.loads(image.info.get("omni") or image.getexif()[ExifTags.Base.ImageDescription])
    assert (record["omni_pipelines"], record["pipeline"]) == (2, "image")
    assert_close(pipe(**record["settings"], output_type="pt").images[0], result.images[1], 1e-5)
    assert_differs(result.images[0], result.images[1])
    assert b"dark" not in result.save(tmp_path / f"private{suffix}", metadata=False)[0].read_bytes()


def test_what_cannot_be_saved_says_so(pipe, tmp_path):
    with pytest.raises(ValueError, match=r"\.png"):
        draw(pipe).save(tmp_path / "out.txt")
    with pytest.raises(ValueError, match="Latents"):
        draw(pipe, output_type="latent").save(tmp_path / "out.png")
    assert list(tmp_path.iterdir()) == []


def test_a_notebook_shows_images_and_keeps_prompts_as_text(pipe):
    page = draw(pipe, ['"><script>', "b"])._repr_html_()
    assert page.count("<img") == 2 and "<script>" not in page


def test_a_selected_sample_keeps_its_own_settings(ours):
    batch = ours("nano")(**SMALL | {"prompt": ["a", "b"]})
    assert batch.select(-1).seeds == batch.seeds[-1:]
    with pytest.raises(IndexError):
        batch.select(len(batch.seeds))
    second = batch.select(1)
    assert second.images.equal(batch.images[1:])
    assert (second.seeds, second.settings[0]["prompt"]) == ([1], "b")
