import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import av
import numpy as np
import pytest
import torch

from omni_models.vae.wan_layers import WanPass
from omni_pipelines import (
    Cosmos3ActionPipeline,
    Cosmos3ImagePipeline,
    Cosmos3TransferPipeline,
    Cosmos3VideoPipeline,
    UnsafeContentError,
    VideoOutput,
)
from tests.helpers.checkpoints import assert_close, assert_differs, quiet, seeded
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.prompts import framed, observe
from tests.helpers.safety import Checker

FRAMES = smooth_frames(9)
COMMON = {"negative_prompt": "still", "num_inference_steps": 3, "output_type": "pt", "seed": 0}
SMALL = COMMON | {"height": 48, "width": 80, "num_frames": 9}
SEVEN_FRAMES = smooth_frames(7)
QUICK = {"negative_prompt": "", "num_inference_steps": 2, "seed": 0}


@pytest.fixture
def video(ours):
    return lambda prompt="a cube", **arguments: ours("nano", Cosmos3VideoPipeline)(prompt, **SMALL | arguments)


@pytest.mark.parametrize("name", ["image", "video"])
def test_a_batch_equals_its_prompts_alone(video, name):
    prompts, sources = ["a", "a long and winding road"], [smooth_frames(5, 60, 60, seed) for seed in (1, 2)]
    sources = sources if name == "video" else [frames[0] for frames in sources]
    together = video(prompts, **{name: sources}, enable_sound=True, num_videos_per_prompt=2, seed=10)
    for sample in range(4):
        alone = video(prompts[sample // 2], **{name: sources[sample // 2]}, enable_sound=True, seed=10 + sample)
        assert_close(together.frames[sample], alone.frames[0], 1e-5)
        assert_close(together.audio[sample], alone.audio[0], 1e-5)


JOBS = [
    (Cosmos3VideoPipeline, SMALL | {"num_frames": 17}),
    (Cosmos3VideoPipeline, SMALL | {"image": FRAMES[0], "enable_sound": True}),
    (Cosmos3VideoPipeline, SMALL | {"video": FRAMES, "width": 32, "fps": 29.97}),
    (Cosmos3VideoPipeline, SMALL | {"video": FRAMES[::-1], "num_frames": 21}),
    (Cosmos3ActionPipeline, COMMON | {"image": FRAMES[0], "domain_name": "av", "chunk_size": 4}),
    (Cosmos3ActionPipeline, COMMON | {"video": FRAMES[:5], "domain_name": "umi"}),
    (Cosmos3TransferPipeline, SMALL | {"controls": {"depth": FRAMES}, "num_video_frames_per_chunk": 5}),
    (Cosmos3ImagePipeline, COMMON | {"height": 32, "width": 32}),
]


def test_modes_in_any_order_and_at_once_equal_fresh_pipelines(pipe, folder_of):
    fresh = [quiet(kind.from_pretrained(folder_of("nano")))("a", **arguments)[0] for kind, arguments in JOBS]
    shared = {kind: kind.from_pipe(pipe) for kind, _ in JOBS}

    def run(index):
        kind, arguments = JOBS[index]
        assert_close(shared[kind]("a", **arguments)[0], fresh[index], 1e-6)

    for index in (6, 0, 5, 7, 2, 4, 1, 3, 0):
        run(index)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [*range(8), *[2, 3] * 4]))


@pytest.mark.parametrize(("arguments", "encoded"), [({}, 0), ({"image": FRAMES[0]}, 1), ({"video": FRAMES}, 5)])
def test_only_the_conditioning_frames_are_encoded(video, arguments, encoded):
    with mock.patch.object(WanPass, "encode", autospec=True, side_effect=WanPass.encode) as encode:
        video(num_frames=33, output_type="latent", **arguments)
    assert sum(call.args[1].shape[2] for call in encode.call_args_list) == encoded


def test_an_image_counts_even_with_latents(video):
    noise = torch.randn(1, 6, 3, 3, 5, generator=seeded())
    assert torch.equal(video(latents=noise, seed=None, image=FRAMES[0]).frames, video(image=FRAMES[0]).frames)
    assert_differs(video(image=FRAMES[0]).frames, video(image=FRAMES[8]).frames)


def test_an_image_and_a_video_are_fitted_alike(video):
    tall = smooth_frames(1, 130, 70)
    as_video = video(video=tall, condition_frame_indexes_vision=[0]).frames
    assert torch.equal(video(image=tall[0]).frames, as_video)


def test_frames_round_up_and_audio_is_as_long_as_the_video(video):
    with pytest.warns(UserWarning, match="asks for 90 frames.*93 are made"):
        result = video(num_frames=90, height=16, width=16, enable_sound=True)
    assert result.frames.shape[1] == 93 and result.audio.shape == (1, 2, 93 * 48000 // 24)
    video(num_frames=93, height=16, width=16, enable_sound=True, sound_latents=torch.zeros(1, 4, 97))


def test_output_types(video):
    assert [[frame.size for frame in clip] for clip in video(["a", "b"], output_type="pil").frames] == [
        [(80, 48)] * 9
    ] * 2
    assert np.array_equal(video(["a", "b"], output_type="np").frames, video(["a", "b"]).frames.permute(0, 1, 3, 4, 2))
    assert video(output_type="latent", return_dict=False)[0].shape == (1, 6, 3, 3, 5)
    assert video(['"><script>', "b"])._repr_html_().count("<") == 4


def test_a_streamed_file_equals_a_saved_one_and_can_be_made_again(ours, video, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A saved file names its inputs without their folders.
    FRAMES[0].save(tmp_path / "start.png")
    arguments = {
        "prompt": ["a", "b"],
        "image": tmp_path / "start.png",
        "enable_sound": True,
        "fps": 29.97,
        "output_type": "pil",
    }
    held, streamed = video(**arguments), video(**arguments, save_to=tmp_path / "streamed.mp4")
    assert streamed.frames == [tmp_path / "streamed-1.mp4", tmp_path / "streamed-2.mp4"]
    assert np.array_equal(read_clip(held.save(tmp_path / "held.mp4")[1]), read_clip(streamed.frames[1]))
    with av.open(streamed.frames[1]) as file:
        record = json.loads(file.metadata["comment"])
        assert len(file.streams.audio) == 1
    again = ours("nano", Cosmos3VideoPipeline)(**record["settings"])
    assert record["pipeline"] == "video"
    assert_close(again.audio[0], held.audio[1], 1e-5)


def test_streaming_holds_no_more_than_two_chunks(video, tmp_path, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def watching(checker, pixels):
        alive.add(pixels)
        most.append(len(alive))
        return pixels

    monkeypatch.setattr("omni_models.vae.wan_memory.PIXELS_PER_PASS", 1)
    monkeypatch.setattr("omni_pipelines.cosmos3.decoding.check_frames", watching)
    video(num_frames=41, output_type="pil", save_to=tmp_path / "a.mp4")
    assert len(most) == 11 and max(most) <= 2


def test_a_chunk_is_encoded_while_the_next_is_decoded(video, tmp_path, monkeypatch):
    second_is_decoded, decoded, overlapped = threading.Event(), [], []

    def decoding(checker, pixels):
        decoded.append(pixels)
        if len(decoded) == 2:
            second_is_decoded.set()
        return pixels

    @contextmanager
    def slow_writer(*_):
        yield lambda frames: overlapped.append(second_is_decoded.wait(30))

    monkeypatch.setattr("omni_models.vae.wan_memory.PIXELS_PER_PASS", 1)
    monkeypatch.setattr("omni_pipelines.cosmos3.decoding.check_frames", decoding)
    monkeypatch.setattr("omni_pipelines.cosmos3.decoding.video_writer", slow_writer)
    video(output_type="pil", save_to=tmp_path / "a.mp4")
    assert overlapped == [True] * 3


def test_a_refused_video_leaves_no_file(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_models.vae.wan_memory.PIXELS_PER_PASS", 1)  # The first chunk passes, and is written.
    checker = Checker()
    checker.check_video_safety = lambda frames: frames if len(frames) == 1 else None
    with pytest.raises(UnsafeContentError):
        Cosmos3VideoPipeline.from_pipe(pipe, safety_checker=checker)(
            "a", **SMALL | {"output_type": "pil"}, save_to=tmp_path / "a.mp4"
        )
    assert list(tmp_path.iterdir()) == []


def test_tiling_is_obeyed(pipe):
    videos = Cosmos3VideoPipeline.from_pipe(pipe)
    untiled = videos("a", **SMALL, video=FRAMES).frames
    pipe.vae.enable_tiling(32, 32, 16, 16)
    assert_differs(videos("a", **SMALL, video=FRAMES).frames, untiled)


def test_the_default_recipes_prompts_and_the_checkpoints_negative(folder, tmp_path):
    facts = "The video is 2.5 seconds long and is of 2 FPS. This video is of 48x80 resolution."
    arguments = {"num_frames": 5, "fps": 2}
    with pytest.warns(UserWarning, match="no assets/negative_prompt.json"):
        assert observe(quiet(Cosmos3VideoPipeline.from_pretrained(folder)), "Rain.", **arguments)[0] == [
            framed(f"Rain. {facts}"),
            framed(facts),
        ]
    (folder / "assets").mkdir()
    (folder / "assets/negative_prompt.json").write_text('{\n  "look": "dull"\n}')
    Cosmos3ImagePipeline.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    pipe = quiet(Cosmos3VideoPipeline.from_pipe(Cosmos3ImagePipeline.from_pretrained(tmp_path / "saved")))
    caption = '{"fps": 2.0, "a": 1, "duration": "2s", "resolution": {"H": 48, "W": 80}, "aspect_ratio": "16,9"}'
    assert observe(pipe, {"fps": 30, "a": 1}, **arguments)[0] == [
        framed(caption),
        framed(f'{{"look": "dull"}}. {facts}'),
    ]


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("nano", (1280, 720, 189, 35, 6, 10)),
        ("edge", (832, 480, 121, 35, 6, 10)),
        ("distilled", (832, 480, 189, 4, 1, "scheduler")),
    ],
)
def test_defaults_follow_the_config(ours, family, expected):
    defaults = ours(family, Cosmos3VideoPipeline).default_arguments()
    names = ("width", "height", "num_frames", "num_inference_steps", "guidance_scale", "flow_shift")
    assert tuple(defaults[name] for name in names) == expected


@pytest.mark.filterwarnings("error:This checkpoint is not made")
@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("edge", {"height": 720, "width": 1280, "num_frames": 121}, "more pixels than 832x480"),
        ("edge", {"num_frames": 189}, "more than 150 frames"),
        ("nano", {"height": 1088, "width": 1920}, "more pixels than 1280x720"),
        ("nano", {"num_frames": 405}, "more than 400 frames"),
        ("distilled", {"num_inference_steps": 4, "negative_prompt": None}, "without a first image"),
    ],
)
def test_what_a_checkpoint_was_not_trained_on_is_a_warning(ours, family, arguments, message):
    with pytest.raises(UserWarning, match=message):
        ours(family, Cosmos3VideoPipeline)("a", **SMALL | arguments)


@pytest.mark.parametrize("family", ["edge", "distilled", "mini"])
def test_audio_needs_an_audio_head(ours, family):
    with pytest.raises(ValueError, match=r"`enable_sound`.*no audio head"):
        ours(family, Cosmos3VideoPipeline)("a", negative_prompt="", enable_sound=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fps": 0}, "`fps`"),
        ({"fps": -24}, "`fps`"),
        ({"num_frames": 0}, "`num_frames`"),
        ({"image": FRAMES[0], "num_frames": 1}, "too few"),
        ({"image": FRAMES[:2]}, "one for each"),
        ({"image": FRAMES[0], "video": FRAMES}, "not both"),
        ({"video": FRAMES[:2]}, "has 2 frames.*needs 5"),
        ({"video": []}, "at least one frame"),
        ({"video": FRAMES, "condition_frame_indexes_vision": [3]}, "too few"),
        ({"condition_video_keep": "last"}, "needs a `video`"),
        ({"save_to": "a.avi", "output_type": "pil"}, ".mp4"),
        ({"save_to": "a.gif", "output_type": "pil", "fps": 60}, "50 is the most"),
        ({"save_to": f"{__file__}/a.mp4", "output_type": "pil"}, "Cannot write"),
        ({"save_to": "a.mp4"}, "`output_type`"),
    ],
)
def test_bad_arguments_fail_before_any_work(ours, video, arguments, message):
    tripwire = ours("nano", Cosmos3VideoPipeline).transformer.register_forward_pre_hook(
        lambda *_: pytest.fail("work began")
    )
    with tripwire, pytest.raises((ValueError, OSError), match=message):
        video(**arguments)


def test_a_video_may_be_a_file(video, tmp_path):
    path = write_clip(tmp_path / "a.mp4", FRAMES)
    assert torch.equal(video(video=path, condition_video_keep="last").frames, video(video=read_clip(path)[4:]).frames)


@pytest.fixture
def videos(ours):
    return ours("hearing-nano", Cosmos3VideoPipeline)


@pytest.mark.parametrize(
    ("other", "aspect", "remedy"),
    [
        (VideoOutput([SEVEN_FRAMES[:5]], fps=12), "frame rate", {"fps": 6}),
        (VideoOutput([smooth_frames(9)], fps=10), "length", {"num_frames": 5}),
        (VideoOutput([smooth_frames(5, 32, 32)], fps=10), "size", {"height": 32, "width": 32}),
    ],
)
def test_no_video_of_a_call_takes_its_neighbours_defaults(videos, other, aspect, remedy):
    both = {
        "video": [VideoOutput([SEVEN_FRAMES[:5]], fps=10), other],
        "strength": 0.5,
        "output_type": "latent",
        **QUICK,
    }
    with pytest.raises(ValueError, match=f"`video` differ in {aspect}.*Give `{next(iter(remedy))}`"):
        videos(["a", "b"], **both)
    assert videos(["a", "b"], **both, **remedy).settings[1].items() >= remedy.items()


def test_a_redrawn_video_follows_its_source(videos, tmp_path):
    source = write_clip(tmp_path / "in.mp4", smooth_frames(9), fps=10)
    steps = QUICK | {"num_inference_steps": 10, "flow_shift": 1, "output_type": "latent"}
    light, heavy = (videos("a", video=source, strength=strength, **steps) for strength in (0.1, 0.9))
    assert (light.fps, light.stats.steps, light.settings[0]["num_frames"]) == (10, 1, 9)
    own = videos.encode(source)
    assert (light.frames - own).norm() < 0.3 * (heavy.frames - own).norm()
