"""Every form of an image or video reads as the same pixels, and files written play as they should."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageSequence, PngImagePlugin

from omni_pipelines import read_metadata
from omni_pipelines.media.fit import fit, fit_as_diffusers_video
from omni_pipelines.media.read import read_image, read_video
from omni_pipelines.media.write_video import Audio, video_writer
from tests.helpers.media import read_clip, smooth_frames, write_clip

FRAMES = smooth_frames(6)
PICTURE = FRAMES[0]
RGB, GREY = np.array(PICTURE), np.array(PICTURE.convert("L"))
CLIP = np.stack(FRAMES)


def distance(frame, expected):
    expected = expected if expected.ndim == 3 else expected[..., None]
    assert frame.shape == (3, *expected.shape[:2])
    return np.abs(frame.permute(1, 2, 0).float().numpy() - expected).mean()


def overshooting():
    pixels = RGB / 255
    pixels[0, 0] = 1.001, -0.05, 0
    return pixels


PICTURES = {
    "pil": PICTURE,
    "opaque rgba": PICTURE.convert("RGBA"),
    "cmyk": PICTURE.convert("CMYK"),
    "uint8": RGB,
    "reversed view": RGB[..., ::-1].copy()[..., ::-1],
    "rgba array": np.array(PICTURE.convert("RGBA")),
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


@pytest.mark.parametrize("form", PICTURES)
def test_pictures_in_memory(form):
    assert distance(read_image(PICTURES[form]), RGB) < 0.2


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
        PICTURE.convert("L"),
        PICTURE.convert("LA"),
        tmp_path / "deep.png",
        str(tmp_path / "deep.png"),
    ):
        assert distance(read_image(source), GREY) < 0.01
    assert distance(read_image(PICTURE.quantize()), np.array(PICTURE.quantize().convert("RGB"))) == 0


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
    PICTURE.rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif, quality=98)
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
def test_clips_in_memory(source):
    clip = read_video(source)
    assert (clip.length(), clip.size) == (6, (48, 80))
    assert all(distance(*pair) < 0.01 for pair in zip(clip.frames(), CLIP, strict=True))


def test_a_bright_frame_does_not_change_the_range_of_its_clip():
    dark, bright = read_video([np.full((8, 8, 3), -1.0), np.full((8, 8, 3), 0.5)]).frames()
    assert (dark.max(), bright.min()) == (0, 191.25)


def test_clip_files(tmp_path):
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


@pytest.mark.parametrize("method", [fit, fit_as_diffusers_video])
@pytest.mark.parametrize("size", [(48, 96), (96, 48), (200, 320)])
def test_a_circle_stays_round(method, size):
    image = Image.new("RGB", (120, 120))
    ImageDraw.Draw(image).circle((60, 60), 20, "white")
    circle = method(read_image(image), *size)[0] > 127
    assert circle.shape == size
    assert abs(circle.any(0).sum() - circle.any(1).sum()) <= 1 and circle[size[0] // 2, size[1] // 2]


def test_bad_media_is_named(tmp_path):
    PICTURE.save(tmp_path / "whole.jpg")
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
        (read_video, PICTURE, "list of frames"),
        (read_video, RGB, "list of frames"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            read(source)


def write(path, fps=24, sound=None, metadata=None, frames=CLIP):
    with video_writer(path, fps, sound, metadata) as add:
        add(frames[:1])
        add(frames[1:])
    return path


@pytest.mark.parametrize(
    ("fps", "rate"), [(24, 24), (29.97, Fraction(30000, 1001)), (23.976, Fraction(24000, 1001)), (12.5, 12.5)]
)
@pytest.mark.parametrize("seconds_of_sound", [0.1, 3])
def test_mp4(tmp_path, fps, rate, seconds_of_sound):
    tone = np.sin(np.arange(int(48000 * seconds_of_sound)) / 20, dtype=np.float32) * np.float32([[0.5], [0.1]])
    path = write(tmp_path / "a.mp4", fps, Audio(tone, 48000), '{"a": "=;#\\n"}')
    with av.open(path) as file:
        video, audio = file.streams
        assert (video.codec_context.name, video.pix_fmt, video.average_rate, video.frames) == (
            "h264",
            "yuv420p",
            rate,
            6,
        )
        assert abs(audio.duration * audio.time_base - 6 / rate) < 0.002
        assert json.loads(file.metadata["comment"]) == {"a": "=;#\n"}
        heard = np.concatenate([frame.to_ndarray() for frame in file.decode(audio)], 1)
    assert np.abs(heard[:, 2100:4000] - tone[:, 2100:4000]).max() < 0.05  # past the abrupt start
    assert np.abs(read_clip(path) - CLIP.astype(int)).mean() < 4.5  # a wrong colour matrix gives more
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")  # it plays while it downloads


def test_an_odd_side_gains_a_pixel_in_an_mp4_alone(tmp_path):
    odd = CLIP[:, :47, :79]
    written = read_clip(write(tmp_path / "a.mp4", frames=odd))
    assert written.shape == CLIP.shape and np.abs(written[:, :47, :79] - odd.astype(int)).mean() < 4.5
    assert read_video(write(tmp_path / "a.webp", frames=odd)).size == (47, 79)


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a.webp"])
@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([CLIP, CLIP[:, :40]], "one size.*80x48 and 80x40"),
        ([np.zeros((1, 2, 70_000, 3), np.uint8)], "a frame is 70000x2"),
        ([CLIP[..., 0]], "should be RGB"),
        ([], "at least one frame"),
    ],
)
def test_frames_that_no_file_can_hold_are_refused(tmp_path, name, parts, message):
    with pytest.raises(ValueError, match=message), video_writer(tmp_path / name, 24, None, None) as add:
        for frames in parts:
            add(frames)
    assert not any(tmp_path.iterdir())


def test_a_sample_rate_that_aac_lacks_is_converted(tmp_path):
    tone = np.sin(2 * np.pi * 500 * np.arange(20_000, dtype=np.float32) / 20_000)[None] / 2
    with av.open(write(tmp_path / "a.mp4", 6, Audio(tone, 20_000))) as file:
        heard = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert np.abs(np.fft.rfft(heard[:48_000])).argmax() == 500


@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
def test_animations_keep_their_length_and_say_that_they_lose_sound(tmp_path, name):
    with pytest.warns(UserWarning, match="audio"):
        path = write(tmp_path / name, 24, Audio(np.zeros((2, 9)), 48000), "settings")
    with Image.open(path) as image:
        assert (
            image.info.get("comment", b"").decode() or image.getexif()[ExifTags.Base.ImageDescription]
        ) == "settings"
        assert sum(frame.copy().info["duration"] for frame in ImageSequence.Iterator(image)) == 250


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_failed_write_keeps_the_old_file(tmp_path, name):
    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt), video_writer(tmp_path / name, 24, None, None) as add:
        add(CLIP)
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_settings_of_version_1_open_and_later_ones_are_refused(tmp_path):
    def stored(version):
        text = f'{{"omni_pipelines": {version}, "pipeline": "image", "model": "mini", "settings": {{"seed": 7}}}}'
        (chunks := PngImagePlugin.PngInfo()).add_text("omni", text)
        PICTURE.save(tmp_path / "a.png", pnginfo=chunks)
        return read_metadata(tmp_path / "a.png")

    assert stored(1)["settings"] == {"seed": 7}
    with pytest.raises(ValueError, match="Upgrade"):
        stored(3)
