"""The size and the frames that a model is shown. Expected values follow qwen-vl-utils' and transformers' rules."""

import base64
import io
import json
import shutil

import pytest
import torch
import transformers
from PIL import Image

from omni_models.vision.source import VisionSource
from omni_models.vision.tower import normalized
from omni_pipelines import CheckpointError, TextPipeline
from omni_pipelines.text.errors import ContextLengthError
from omni_pipelines.text.part_options import VideoOptions
from omni_pipelines.text.parts import PartReader
from tests.helpers.seeing import noise_picture

FRAMES = [Image.new("RGB", (16, 8), (6 * n,) * 3) for n in range(39)]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """39 frames at 10 a second, each as bright as six times its index."""
    path = tmp_path_factory.mktemp("video") / "a.gif"
    FRAMES[0].save(path, save_all=True, append_images=FRAMES[1:], duration=100)
    return path


@pytest.fixture
def reader(llm_folder, tmp_path):
    def of(family="qwen3-vl", **files):
        """Each keyword replaces the JSON file of that name. None deletes it."""
        folder = shutil.copytree(llm_folder(family), tmp_path / family, dirs_exist_ok=True)
        for name, content in files.items():
            path = folder / f"{name}.json"
            path.unlink() if content is None else path.write_text(json.dumps(content))
        return PartReader(VisionSource(folder, {}).spec, 512)

    return of


def indexes(media):
    return (media.frames[:, 0, 0, 0] / 6).round().tolist()


@pytest.mark.parametrize(
    ("family", "options", "expected"),
    [
        ("qwen3-vl", {}, [0, 6, 13, 19, 25, 32, 38, 38]),
        ("qwen2-vl", {}, [0, 8, 15, 23, 30, 38]),
        ("qwen3-vl", {"max_frames": 5}, [0, 13, 25, 38]),
        ("qwen3-vl", {"fps": 0.1, "min_frames": 5}, [0, 8, 15, 23, 30, 38]),
        ("qwen3-vl", {"nframes": 3}, [0, 13, 25, 38]),
        ("qwen3-vl", {"num_frames": 3}, [0, 19, 38, 38]),
        ("qwen3-vl", {"video_start": 1.05, "video_end": 2.05}, [11, 14, 17, 20]),
        ("qwen3-vl", {"video_start": 3.25, "do_sample_frames": False}, [33, 34, 35, 36, 37, 38]),
    ],
)
def test_frames(reader, video, family, options, expected):
    assert indexes(reader(family).read({"video": video, **options})) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"fps": 1, "min_frames": 2}, 4),
        ({"max_frames": 2}, 2),
        ({"num_frames": 10}, 10),
        ({"do_sample_frames": False}, 40),
    ],
)
def test_the_checkpoints_frame_sampling(reader, video, keys, expected):
    assert len(reader(video_preprocessor_config=keys).read({"video": video}).frames) == expected


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("image", {"resized_height": 41, "resized_width": 7}, (40, 8)),
        ("image", {"size": {"shortest_edge": 512, "longest_edge": 600}}, (16, 32)),
        ("video", {"size": {"longest_edge": 8 * 32}}, (4, 8)),
        ("video", {"total_pixels": 4 * 32}, (4, 8)),
        ("video", {"min_pixels": 512}, (16, 32)),
    ],
)
def test_sizes(reader, video, kind, options, size):
    source = FRAMES[0] if kind == "image" else video
    assert reader().read({kind: source, **options}).frames.shape[2:] == size


def test_a_low_detail_only_ever_shrinks(reader):
    spec = reader(video_preprocessor_config={"size": {"shortest_edge": 2**12, "longest_edge": 24 * 2**20}}).spec

    def size(frames, **options):
        return VideoOptions.check(options).frame_size(spec, 1024, 1024, frames)

    assert size(4, detail="low") == size(4, detail="low", max_pixels=2**20) == (512, 512)
    assert size(384, detail="low") == size(384) == (256, 256)  # The checkpoint's budget for a video is tighter.


def test_frames_in_one_data_url_or_in_a_list_of_urls(reader, tmp_path):
    encoded, urls = [], []
    for frame in FRAMES[:25:5]:
        frame.save(buffer := io.BytesIO(), "JPEG", quality=100)
        encoded.append(base64.b64encode(buffer.getvalue()).decode())
        (path := tmp_path / f"{len(urls)}.jpg").write_bytes(buffer.getvalue())
        urls.append(path.as_uri())
    for source in (f"data:video/jpeg;base64,{','.join(encoded)}", urls):
        media = reader("qwen2.5-vl").read({"video": source, "sample_fps": 0.5})
        assert indexes(media) == [0, 5, 10, 15, 20, 20] and media.seconds_per_group == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fps": 1, "nframes": 4}, "`fps` does not go with `nframes`"),
        ({"size": {"longest_edge": 99}, "max_pixels": 99}, "`max_pixels` does not go with `size`"),
        ({"resized_height": 8}, "go together"),
        ({"nframes": 42}, "has 39 frames"),
        ({"num_frames": 10**9}, "OMNI_MAX_CHAT_FRAMES"),
        ({"min_frames": 8, "max_frames": 4}, "more than `max_frames`"),
        ({"video_start": 5}, "No frame lies"),
        ({"sample_fps": 1}, "rate of its own"),
        ({"min_pixels": 10**400}, "`min_pixels`"),
    ],
)
def test_faulty_options(reader, video, options, message):
    with pytest.raises(ValueError, match=message):
        reader().read({"video": video, **options})


def test_media_past_the_positions_are_refused_before_they_are_resized(llm_folder, video, monkeypatch):
    llm, resized = TextPipeline.from_pretrained(llm_folder("qwen3-vl")), []
    monkeypatch.setattr("omni_pipelines.text.parts.stretch", lambda frame, *size: resized.append(size) or frame)
    parts = [{"image": FRAMES[0], "min_pixels": 4000}, {"video": video, "resized_height": 40, "resized_width": 40}]
    with pytest.raises(ContextLengthError, match="512 positions"):
        llm([{"role": "user", "content": parts}])
    assert len(resized) == 1


@pytest.mark.parametrize(
    "keys",
    [
        {"resample": 2, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]},
        {"rescale_factor": 0.01, "do_normalize": False},
        {"do_rescale": False, "image_mean": 100.0, "image_std": 50.0},
    ],
)
def test_the_nested_processor_config_wins_and_gives_transformers_pixels(reader, keys):
    keys = keys | {"size": {"shortest_edge": 16, "longest_edge": 150}, "patch_size": 2}
    image = noise_picture(30, 41)
    media = reader(processor_config={"image_processor": keys}).read({"image": image})
    expected = transformers.Qwen2VLImageProcessorPil(**keys)(image, return_tensors="pt")["pixel_values"]
    pixels = normalized(media.frames, media.processing)
    torch.testing.assert_close(pixels.flatten().sort().values, expected.flatten().sort().values)


def test_a_video_follows_its_own_processor_or_else_the_images(reader, video):
    nested = {"video_processor": {"image_mean": [0, 0, 0], "max_pixels": 8 * 32}}
    own = reader(processor_config=nested).read({"video": video})
    assert own.processing.image_mean == (0, 0, 0) and own.frames.shape[2:] == (4, 8)
    older = reader("qwen2-vl", video_preprocessor_config=None, preprocessor_config={"max_pixels": 32})
    assert older.read({"video": video}).frames.shape[2:] == (4, 8)
    capped = {"cap_pixels_per_frame": True, "max_video_tokens": 2, "min_pixels": 16}
    assert reader(processor_config={"video_processor": capped}).read({"video": video}).frames.shape[2:] == (4, 8)


@pytest.mark.parametrize("keys", [{"do_resize": False}, {"patch_size": 14}, {"merge_size": 1}])
def test_a_processor_that_cannot_be_followed_is_refused(reader, keys):
    with pytest.raises(CheckpointError, match=min(keys)):
        reader(preprocessor_config=keys)
