"""A file's audio is heard when a player plays it. The files are silent but for a beep, and are not written by us."""

from fractions import Fraction

import av
import numpy as np
import pytest

from omni_pipelines.media.audio import carries_audio, read_audio
from omni_pipelines.media.read import read_video

RATE, FPS, PITCH = 16_000, 20, 600


def write(path, *, video=(0, 3), audio=((0, 3),), beep=2.0, rate=44_100, layout="stereo", codecs=("aac",)):
    """`video` and each of `audio` are spans of the file's own clock. The beep lasts a quarter of a second."""
    with av.open(path, "w") as file:
        frames = video and file.add_stream("libx264", rate=FPS, width=32, height=32)
        tracks = [file.add_stream(codec, rate=rate, layout=layout) for codec in codecs]
        for number in range(*(round(FPS * second) for second in video)) if video else ():
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            frame.pts = number
            file.mux(frames.encode(frame))
        file.mux(frames.encode() if video else [])
        for track in tracks:
            for start in (start for span in audio for start in range(*(int(rate * s) for s in span), 1024)):
                seconds = np.arange(start, start + 1024) / rate
                wave = np.float32(0.3 * np.sin(2 * np.pi * PITCH * seconds) * (abs(seconds - beep - 0.125) < 0.125))
                block = av.AudioFrame.from_ndarray(np.tile(wave, (track.layout.nb_channels, 1)), "fltp", layout)
                block.sample_rate, block.pts, block.time_base = rate, start, Fraction(1, rate)
                file.mux(track.encode(block))
            file.mux(track.encode())
    return path


def joined(*paths):
    whole = paths[0].with_stem("joined")
    whole.write_bytes(b"".join(path.read_bytes() for path in paths))
    return whole


def assert_beeps_at(path, second):
    samples = read_audio(path, RATE, 6 * RATE).numpy()
    for channel in samples:
        loud = np.flatnonzero(np.abs(channel) > 0.15) / RATE
        assert [loud[0], loud[-1]] == pytest.approx([second, second + 0.25], abs=0.05)
        assert np.abs(np.fft.rfft(channel)).argmax() / 6 == pytest.approx(PITCH, abs=3)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize(
    ("spans", "second"),
    [
        ({}, 2),
        ({"audio": [(1.2, 3)]}, 2),
        ({"video": (0.75, 3)}, 1.25),
        ({"video": (1, 3), "audio": [(1.5, 3)]}, 1),
        ({"audio": [(0, 0.5), (1.4, 3)]}, 2),
        ({"video": None, "audio": [(0, 0.5), (1.4, 3)]}, 2),
    ],
    ids=["plain", "late audio", "late video", "both late", "gap", "gap without video"],
)
def test_late_starts_and_gaps(tmp_path, suffix, spans, second):
    assert_beeps_at(write(tmp_path / f"a{suffix}", **spans), second)


@pytest.mark.parametrize("later", [{"rate": 22_050}, {"layout": "mono"}, {"layout": "5.1", "rate": 48_000}])
def test_a_format_that_changes_on_the_way(tmp_path, later):
    first = write(tmp_path / "1.ts", video=(1, 2), audio=[(1, 2)], beep=9)
    second = write(tmp_path / "2.ts", video=(2, 4), audio=[(2, 4)], beep=2.5, **later)
    assert_beeps_at(joined(first, second), 1.5)


def test_audio_that_overlaps_does_not_delay_the_rest(tmp_path):
    first = write(tmp_path / "1.ts", video=(1, 2), audio=[(1, 2.6)], beep=9)
    second = write(tmp_path / "2.ts", video=(2, 4), audio=[(2, 4)], beep=3)
    assert_beeps_at(joined(first, second), 2)


def test_joined_recordings_whose_clocks_start_again(tmp_path):
    first = write(tmp_path / "1.ts", video=(1, 3), audio=[(1, 2.2)], beep=9)
    whole = joined(first, write(tmp_path / "2.ts", video=(1, 3), audio=[(1.3, 3)]))
    assert read_video(whole).length() == 4 * FPS
    assert_beeps_at(whole, 3)


def test_joined_recordings_without_video_follow_one_another(tmp_path):
    first = write(tmp_path / "1.ts", video=None, audio=[(1, 2)], beep=9)
    assert_beeps_at(joined(first, write(tmp_path / "2.ts", video=None, audio=[(1, 3)])), 2.05)


@pytest.mark.parametrize("label", [b"A_NEW", b"A_DTS"], ids=["no decoder", "packets that do not decode"])
def test_the_first_track_that_decodes_is_read(tmp_path, label):
    path = write(tmp_path / "a.mkv", codecs=("ac3", "aac"))
    path.write_bytes(path.read_bytes().replace(b"A_AC3", label))
    assert_beeps_at(path, 2)

    path.write_bytes(path.read_bytes().replace(b"A_AAC", label))
    assert carries_audio(path)
    with pytest.raises(ValueError, match="no audio that FFmpeg can decode"):
        read_audio(path, RATE, RATE)


def test_an_empty_track_is_no_audio(tmp_path):
    assert not carries_audio(write(tmp_path / "a.mkv", audio=[]))
