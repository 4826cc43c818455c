"""A video follows the audio that it is given."""

import wave

import numpy as np
import pytest
import torch

from omni_pipelines import Cosmos3VideoPipeline
from omni_pipelines.media.audio import read_audio
from tests.helpers.checkpoints import assert_close, assert_differs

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


@pytest.mark.parametrize(("rate", "channels"), [(48_000, 2), (44_100, 1), (8_000, 2)])
def test_audio_is_resampled_to_stereo_and_padded(tmp_path, rate, channels):
    for source in (write_wav(tmp_path / "a.wav", tone(rate), rate, channels), (tone(rate), rate)):
        samples = read_audio(source, 48_000, 30_000)
        assert samples.shape == (2, 30_000) and not samples[:, 24_100:].any()
        assert_close(samples[:, 500:23_500], torch.tensor(tone(48_000)[500:23_500]).float().expand(2, -1), 0.01)


def test_audio_needs_an_encoder(ours):
    with pytest.raises(ValueError, match=r"`audio` cannot work.*no audio encoder.*`sound_tokenizer`"):
        ours("nano", Cosmos3VideoPipeline)("a", audio=tone(48_000), num_frames=5, height=48, width=80, **QUICK)


def test_other_audio_gives_another_video(videos):
    clip = {"num_frames": 5, "height": 48, "width": 80, "output_type": "latent", **QUICK}
    both = videos(["a", "a"], audio=[tone(48_000), tone(9_000, 3)], **clip | {"seed": [0, 0]}).frames
    assert_close(both[0], videos("a", audio=tone(48_000), **clip).frames[0], 1e-5)
    assert not torch.equal(both[0], both[1])
    assert_differs(both[0], videos("a", enable_sound=True, **clip).frames[0])
