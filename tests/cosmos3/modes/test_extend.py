"""Extending videos, redrawing them, and sound as an input."""

import wave

import av
import numpy as np
import pytest
import torch
from diffusers.pipelines.cosmos.pipeline_cosmos3_omni import Cosmos3OmniPipelineOutput

from omni_pipelines import Cosmos3VideoPipeline, VideoOutput, load_jobs
from omni_pipelines.apps.cli import main
from omni_pipelines.cosmos3 import decoding
from tests.helpers.checkpoints import assert_close, seeded
from tests.helpers.media import read_clip, smooth_frames, write_clip

FRAMES = smooth_frames(7)
QUICK = {"negative_prompt": "", "num_inference_steps": 2, "seed": 0}


@pytest.fixture
def videos(ours):
    return ours("hearing-nano", Cosmos3VideoPipeline)


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def write_wav(path, samples, rate, channels=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(np.int16(32767 * samples).repeat(channels).tobytes())
    return path


def test_extending_is_a_loop_over_the_last_frames(videos):
    result = videos.extend(FRAMES, "a", num_frames=7, chunk_frames=9, output_type="pt", **QUICK)
    expected = torch.from_numpy(np.stack(FRAMES)).permute(0, 3, 1, 2) / 255
    by_hand = QUICK | {"seed": None, "generator": seeded(), "num_frames": 9, "height": 48, "width": 80}
    chunk = expected
    for _ in range(2):
        chunk = videos("a", video=chunk[-5:], output_type="pt", **by_hand).frames[0]
        expected = torch.cat([expected, chunk[5:]])
    assert result.frames.shape[1] == 14
    assert_close(result.frames[0, :11], expected[:11])
    assert_close(result.frames[0], expected[:14], 0.01)  # By hand, the second chunk's frames are rounded to 8 bits.


def test_with_save_to_each_chunk_is_written_before_the_next_is_made(videos, tmp_path, monkeypatch):
    written, seen, to_bytes = [], [], decoding.to_bytes
    monkeypatch.setattr(decoding, "to_bytes", lambda pixels: written.append(len(pixels)) or to_bytes(pixels))
    source = write_clip(tmp_path / "in.mp4", FRAMES, fps=10)
    watch = {"callback_on_step_end": lambda *_: seen.append(sum(written))}
    result = videos.extend(source, "a", num_frames=12, chunk_frames=9, save_to=tmp_path / "out.mp4", **watch, **QUICK)
    assert seen == [7, 7, 11, 11, 15, 15]
    assert result.fps == 10 and len(read_clip(*result.frames)) == 19


def test_the_audio_stays_in_step(videos, tmp_path):
    first = videos("a", num_frames=9, height=48, width=80, fps=29.97, enable_sound=True, **QUICK)
    longer = videos.extend(first, "a", num_frames=10, chunk_frames=9, **QUICK)
    old, new = longer.audio[..., : first.audio.shape[-1]], longer.audio[..., first.audio.shape[-1] :]
    assert longer.audio.shape[-1] == round(19 / 29.97 * 48_000)
    assert_close(old, first.audio, 1e-6)
    assert all(part.abs().max() > 0 for part in new.split(400, -1))
    with av.open(*longer.save(tmp_path / "out.mp4")) as file:
        picture, sound = (float(stream.duration * stream.time_base) for stream in file.streams)
    assert sound == pytest.approx(picture, abs=0.03)

    quiet = videos.extend(tmp_path / "out.mp4", "a", num_frames=4, enable_sound=False, **QUICK)
    assert quiet.audio[..., :1000].any() and not quiet.audio[..., -6000:].any()


def test_a_quiet_last_moment_does_not_set_the_new_audios_level(videos, tmp_path):
    clip = videos("a", num_frames=17, height=48, width=80, enable_sound=True, **QUICK)
    clip.audio[:] = torch.tensor(tone(48_000, 1)[: clip.audio.shape[-1]])
    levels = []
    for fade in (1, 0.01):
        clip.audio[..., 20_000:] *= fade
        longer = videos.extend(clip, "a", num_frames=4, chunk_frames=9, **QUICK)
        levels.append(float(longer.audio[..., clip.audio.shape[-1] :].std()))
    assert levels[1] == pytest.approx(levels[0], rel=0.5)


def with_audio(frames, fps):
    """A video whose audio is silent until its third frame."""
    samples = torch.tensor(tone(48_000, len(frames) / fps)).float().repeat(1, 2, 1)
    samples[..., : round(2 / fps * 48_000)] = 0
    return VideoOutput([frames], samples, fps=fps, sample_rate=48_000)


def test_a_call_with_extend_by_makes_audio_as_extend_does(videos, ours):
    source = with_audio(FRAMES, 10)
    assert videos("a", video=source, extend_by=4, **QUICK).audio[..., -4000:].any()
    assert videos("a", video=FRAMES, extend_by=4, **QUICK).audio is None
    with pytest.warns(UserWarning, match="keeps its audio, but this model makes none"):
        kept = ours("mini", Cosmos3VideoPipeline).extend(source, "a", num_frames=1, **QUICK).audio
    assert torch.equal(kept[..., : source.audio.shape[-1]], source.audio)


@pytest.mark.parametrize("work", [{"strength": 0.5}, {"extend_by": 4, "enable_sound": False}])
@pytest.mark.parametrize("fps", [None, 20])
def test_the_sources_audio_is_kept_in_step(videos, work, fps):
    result = videos("a", video=with_audio(FRAMES, 10), fps=fps, **work, **QUICK)
    loud = (result.audio[0, 0].abs() > 0.1).nonzero()[[0, -1], 0]
    assert (loud / 48_000 * result.fps).tolist() == pytest.approx([2, 7], abs=0.02)


def test_an_output_in_diffusers_form_keeps_its_audio(videos):
    (sound,) = with_audio(FRAMES, 24).audio
    longer = videos.extend(Cosmos3OmniPipelineOutput(FRAMES, sound), "a", num_frames=4, **QUICK)
    assert torch.equal(longer.audio[0, :, : sound.shape[1]], sound)


def test_audio_is_not_made_for_a_file_that_cannot_hold_it(videos, tmp_path):
    with pytest.raises(ValueError, match=r"\.gif file cannot hold the audio"):
        videos("a", enable_sound=True, save_to=tmp_path / "a.gif", **QUICK)


def test_a_size_that_the_model_cannot_take_is_kept(videos):
    frames = [frame.resize((85, 50)) for frame in FRAMES]
    longer = videos.extend(frames, "a", num_frames=4, **QUICK)
    assert np.shape(longer.frames) == (1, 11, 50, 85, 3)
    assert np.array_equal(longer.frames[0][:7], frames)
    assert np.array_equal(videos(**longer.settings[0] | {"video": frames}).frames, longer.frames)
    assert np.shape(videos("a", video=frames, strength=0.5, **QUICK).frames) == (1, 7, 50, 85, 3)


def test_a_jobs_resolution_keeps_the_shape_of_what_it_edits(tmp_path):
    FRAMES[0].save(tmp_path / "in.png")
    (job,) = load_jobs([{"prompt": "a", "image": tmp_path / "in.png", "strength": 0.5, "resolution": 256}])
    assert "resolution" in job.arguments and "width" not in job.arguments


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"audio": np.zeros((6, 100), np.float32)}, "`audio` has 6 channels"),
        ({"audio": np.full(100, np.nan)}, "`audio` has samples that are NaN"),
        ({"audio": __file__}, "`audio`.*damaged or in an unknown format"),
        ({"strength": 0.5}, "`strength` needs a `video`"),
        ({"video": FRAMES, "strength": 0.5, "last_image": FRAMES[0]}, "`strength` does not go with `last_image`"),
        ({"image": FRAMES[0], "last_image": FRAMES[1]}, "`num_frames` 5 is too few.*`image` and `last_image`"),
    ],
)
def test_bad_combinations_are_named(videos, arguments, named):
    with pytest.raises(ValueError, match=named):
        videos("a", **QUICK | {"num_frames": 5, "height": 48, "width": 80} | arguments)


def test_extend_names_its_own_arguments(videos):
    with pytest.raises(ValueError, match="as `num_frames`, not `extend_by`"):
        videos.extend(smooth_frames(5), "a", extend_by=4)
    with pytest.raises(ValueError, match="`chunk_frames` should be at least 9"):
        videos.extend(FRAMES, "a", num_frames=4, chunk_frames=5, **QUICK)
    with pytest.raises(ValueError, match="With `num_frames`, the video has 1,000,007 frames"):
        videos.extend(FRAMES, "a", num_frames=10**6, **QUICK)


@pytest.mark.filterwarnings("ignore:.*negative_prompt.json")
def test_flags_and_nvidias_job_files(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip("in.mp4", FRAMES)
    write_wav("a.wav", tone(48_000), 48_000)
    FRAMES[0].save("in.png")
    model = ["-m", str(folder_of("hearing-nano"))]
    generate = ["generate", "a", *model, "--steps", "1", "--frames", "9"]
    assert main([*generate, "--video", "in.mp4", "--extend-by", "6", "-o", "long.mp4"]) == 0
    assert main([*generate, "--audio", "a.wav", "--last-image", "in.png", "--width", "80", "--height", "48"]) == 0
    for name, length in (("long", 13), ("output", 9)):
        assert main(["generate", "--from", f"{name}.mp4", *model, "-o", f"{name}-again.mp4"]) == 0
        assert len(read_clip(f"{name}.mp4")) == length
        assert np.array_equal(read_clip(f"{name}.mp4"), read_clip(f"{name}-again.mp4"))

    shared = {"prompt": "a", "vision_path": "in.png"}
    edit, heard = load_jobs(
        [shared | {"model_mode": "image2image"}, shared | {"model_mode": "audio_image2video", "sound_path": "a.wav"}]
    )
    assert (edit.pipeline, edit.arguments.keys()) == ("image", {"prompt", "seed", "image"})
    assert (heard.pipeline, heard.arguments["audio"]) == ("video", str(tmp_path / "a.wav"))
