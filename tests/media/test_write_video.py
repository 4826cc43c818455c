"""Writing MP4, GIF and WebP files."""

import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageSequence

from omni_pipelines.media.read import read_video
from omni_pipelines.media.write_video import Audio, video_writer
from tests.helpers.media import read_clip, smooth_frames

FRAMES = smooth_frames(6)
CLIP = np.stack(FRAMES)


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
def test_animations_keep_their_length_and_say_that_they_lose_audio(tmp_path, name):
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
