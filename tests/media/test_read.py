"""Every form of an image or video reads as the same pixels, and files written play as they should."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from omni_pipelines.media.read import read_image, read_video
from tests.helpers.media import smooth_frames, write_clip

FRAMES = smooth_frames(6)
IMAGE = FRAMES[0]
RGB, GREY = np.array(IMAGE), np.array(IMAGE.convert("L"))
CLIP = np.stack(FRAMES)


def distance(frame, expected):
    expected = expected if expected.ndim == 3 else expected[..., None]
    assert frame.shape == (3, *expected.shape[:2])
    return np.abs(frame.permute(1, 2, 0).float().numpy() - expected).mean()


def overshooting():
    pixels = RGB / 255
    pixels[0, 0] = 1.001, -0.05, 0
    return pixels


IMAGES = {
    "pil": IMAGE,
    "opaque rgba": IMAGE.convert("RGBA"),
    "cmyk": IMAGE.convert("CMYK"),
    "uint8": RGB,
    "reversed view": RGB[..., ::-1].copy()[..., ::-1],
    "rgba array": np.array(IMAGE.convert("RGBA")),
    "uint16": RGB.astype(np.uint16) * 257,
    "big-endian uint16": (RGB.astype(np.uint16) * 257).astype(">u2"),
    "int64": RGB.astype(np.int64),
    "0..1": RGB / 255,
    "-1..1": RGB / 127.5 - 1,
    "float 0..255": RGB.astype(np.float32),
    "overshoot": overshooting(),
    "batch of one": RGB[None],
    "channels-first array": RGB.transpose(2, 0, 1),
    "tensor": torch.tensor(RGB).permute(2, 0, 1),
    "channels-last tensor": torch.tensor(RGB),
    "float tensor": torch.tensor(RGB).permute(2, 0, 1)[None].div(255).requires_grad_(),
}


@pytest.mark.parametrize("form", IMAGES)
def test_images_in_memory(form):
    assert distance(read_image(IMAGES[form]), RGB) < 0.2


@pytest.mark.parametrize("darkest", [100, 115, 126])
def test_a_range_that_cannot_be_told_is_refused(darkest):
    bright = RGB.clip(darkest) / 127.5 - 1
    for read, source in ((read_image, bright), (read_video, [bright, bright])):
        with pytest.raises(ValueError, match="could be -1 to 1 or 0 to 1"):
            read(source)
    assert distance(read_image((bright + 1) / 2), RGB.clip(darkest)) < 0.01


def test_standardized_pixels_are_not_taken_for_a_dark_image():
    with pytest.raises(ValueError, match="should run from 0 to 1"):
        read_image((RGB / 255 - 0.45) / 0.225)
    assert distance(read_image(np.float32(RGB // 64)), RGB // 64) == 0


def test_grey_palette_and_16_bit(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for source in (
        GREY,
        GREY[..., None],
        IMAGE.convert("L"),
        IMAGE.convert("LA"),
        tmp_path / "deep.png",
        str(tmp_path / "deep.png"),
    ):
        assert distance(read_image(source), GREY) < 0.01
    assert distance(read_image(IMAGE.quantize()), np.array(IMAGE.quantize().convert("RGB"))) == 0


def test_transparency_lies_on_white():
    rgba = np.dstack([RGB, np.full_like(GREY, 51)])
    palette = Image.new("P", (80, 48), 0)
    palette.info["transparency"] = 0
    for source in (rgba, rgba / 255, Image.fromarray(rgba)):
        assert distance(read_image(source), 0.2 * RGB + 0.8 * 255) < 0.01
    assert read_image(palette).min() == 255


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=98)
    with Image.open(tmp_path / "phone.jpg") as opened:
        assert distance(read_image(opened), RGB) < 2
    assert distance(read_image(tmp_path / "phone.jpg"), RGB) < 2


@pytest.mark.parametrize(
    "source",
    [
        FRAMES,
        CLIP,
        CLIP / 255,
        CLIP[None],
        list(CLIP),
        [f.convert("RGBA") for f in FRAMES],
        torch.tensor(CLIP).permute(0, 3, 1, 2),
    ],
)
def test_videos_in_memory(source):
    clip = read_video(source)
    assert (clip.length(), clip.size) == (6, (48, 80))
    assert all(distance(*pair) < 0.01 for pair in zip(clip.frames(), CLIP, strict=True))


def test_a_bright_frame_does_not_change_the_range_of_its_video():
    dark, bright = read_video([np.full((8, 8, 3), -1.0), np.full((8, 8, 3), 0.5)]).frames()
    assert (dark.max(), bright.min()) == (0, 191.25)


def test_video_files(tmp_path):
    FRAMES[0].save(tmp_path / "a.webp", save_all=True, append_images=FRAMES[1:], duration=50, lossless=True)
    sideways = [frame.rotate(90, expand=True) for frame in FRAMES]
    narrow = [frame.resize((40, 48)) for frame in FRAMES]
    paths = [
        tmp_path / "a.webp",
        write_clip(tmp_path / "plain.mp4", FRAMES, 20),
        write_clip(tmp_path / "phone.mov", sideways, 20, lambda stream: stream.set_display_rotation(-90)),
        write_clip(
            tmp_path / "dvd.mp4", narrow, 20, lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2))
        ),
    ]
    for path in paths:
        clip = read_video(path)
        assert (clip.length(), clip.fps) == (6, 20)
        assert all(distance(*pair) < 2 for pair in zip(clip.frames(), CLIP, strict=True))


def test_bad_media_is_named(tmp_path):
    IMAGE.save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-200])
    (tmp_path / "cut.mp4").write_bytes(write_clip(tmp_path / "whole.mp4", FRAMES).read_bytes()[:500])
    for read, source, message in [
        (read_image, tmp_path / "cut.jpg", "cut.jpg is damaged"),
        (read_image, tmp_path / "whole.mp4", "is a video, not an image"),
        (read_image, "absent.png", "no file 'absent.png'"),
        (read_image, CLIP, "one image"),
        (read_image, RGB * np.nan, "from 0 to 1"),
        (read_image, RGB * 9.0, "0 to 255"),
        (read_image, np.zeros((9, 9, 9)), "RGB"),
        (read_image, 3, "got int"),
        (read_video, tmp_path / "cut.mp4", "cut.mp4 is damaged"),
        (read_video, [], "at least one frame"),
        (read_video, IMAGE, "list of frames"),
        (read_video, RGB, "list of frames"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            read(source)
