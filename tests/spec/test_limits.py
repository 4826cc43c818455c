"""Past a limit the refusal is clear and takes little memory. A damaged file is never a crash."""

import json
import os
import struct
import zlib
from random import Random

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from omni_pipelines import Cosmos3VideoPipeline, JobFileError, load_jobs, read_metadata
from omni_pipelines.media.metadata import metadata_json
from omni_pipelines.media.read import read_image
from omni_pipelines.media.write_image import write_image
from omni_pipelines.media.write_video import video_writer
from omni_pipelines.spec.limits import LIMITS
from tests.helpers.caps import memory_capped, on_linux
from tests.helpers.media import smooth_frames

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
SMALL = {"prompt": "a", "negative_prompt": "", "height": 16, "width": 16, "num_frames": 5, "num_inference_steps": 1}


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


def huge_png(path, side=12_000):
    """A small file whose header asks for much."""
    Image.new("RGB", (1, 1)).save(path)
    data, header = path.read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    return path


@on_linux
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("prompt_characters", {"prompt": "a" * 100_001}),
        ("prompt_characters", {"negative_prompt": {"a": "b" * 100_001}}),
        ("nesting", {"prompt": nested(100_000)}),
        ("pixels", {"height": 2**40, "width": 2**40}),
        ("frames", {"num_frames": 10**30}),
        ("steps", {"num_inference_steps": 10**9}),
        ("samples", {"num_videos_per_prompt": 10**9}),
        ("samples", {"seed": range(10**15)}),
        ("call_pixels", {"height": 4096, "width": 4096, "num_frames": 401}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_call_past_a_limit(ours, name, arguments):
    pipe = ours("nano", Cosmos3VideoPipeline)
    with memory_capped(), pytest.raises(ValueError, match=f"limit is {LIMITS[name][1]:,}.*OMNI_MAX_{name.upper()}"):
        pipe(**SMALL | arguments)


@on_linux
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_an_image_that_would_unpack_to_too_much_and_a_strip(ours, tmp_path):
    pipe = ours("nano", Cosmos3VideoPipeline)
    with memory_capped():
        with pytest.raises(ValueError, match="OMNI_MAX_INPUT_PIXELS"):
            read_image(huge_png(tmp_path / "a.png"))
        strip = Image.new("RGB", (2_000_000, 1), "red")
        assert pipe(**SMALL, image=strip).frames[0][0].size == (16, 16)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))


@on_linux
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", "[" * 1_000_000, "nested too deeply"),
        ("a.json", json.dumps({"prompt": nested(100)}), "OMNI_MAX_NESTING"),
        ("a.jsonl", '{"prompt": "a", "count": 1000000000}', "OMNI_MAX_JOBS"),
        ("a.yaml", "[" * 1_000_000, "nesting"),
        ("a.yaml", "- " * 100, "OMNI_MAX_NESTING"),
        ("a.yaml", LAUGHS, "too large"),
        ("a.yaml", "&a {prompt: *a}", "nested too deeply"),
        ("a.txt", "a" * 100_001, "OMNI_MAX_PROMPT_CHARACTERS"),
        ("a.csv", "prompt,width,height\na,99999,99999", "OMNI_MAX_PIXELS"),
        ("a.csv", "prompt,seed\na," + "9" * 100_000, "`seed`"),
    ],
    ids=lambda value: value[:20],
)
def test_a_job_file_past_a_limit(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with memory_capped(), pytest.raises(JobFileError, match=message):
        load_jobs(tmp_path / name)


@on_linux
def test_a_huge_file_is_not_read(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(2**33)  # sparse
    with memory_capped(), pytest.raises(JobFileError, match="OMNI_MAX_FILE_BYTES"):
        load_jobs(tmp_path / "a.txt")


def test_a_limit_can_be_changed(ours, monkeypatch):
    pipe = ours("nano", Cosmos3VideoPipeline)
    monkeypatch.setenv("OMNI_MAX_STEPS", "2")
    assert pipe(**SMALL | {"num_inference_steps": 2}).stats.steps == 2
    with pytest.raises(ValueError, match="3 steps, and the limit is 2"):
        pipe(**SMALL | {"num_inference_steps": 3})
    monkeypatch.setenv("OMNI_MAX_STEPS", "lots")
    with pytest.raises(ValueError, match="OMNI_MAX_STEPS should be a whole number"):
        pipe(**SMALL)


SPLICES = [
    *(
        b'"',
        b"'",
        b",",
        b";",
        b"\n",
        b"\r",
        b"\0",
        b"\\",
        b"{",
        b"}",
        b"[",
        b"]",
        b":",
        b": ",
        b"- ",
        b"#",
        b"=",
        b"\xff",
    ),
    *(b"&a ", b"*a", b"<<: ", b"!!python/name:os.getcwd ", b"? ", b"---\n", b"null", b"true", b"[]", b"{}", b"NaN"),
    *(b"-1", b"0", b"1e999", b"9" * 30, b"\\ud800", b"\\u0000", "²٣\u2028".encode(), b"~x/", b"../"),
]


def mutations(data):
    rng = Random(data)
    for _ in range(ROUNDS):
        changed = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(changed) + 1), rng.randrange(len(data))
            new = rng.choice(
                [rng.choice(SPLICES), rng.choice(SPLICES), rng.randbytes(1), data[other : other + 12], b""]
            )
            changed[at : at + rng.choice([0, len(new), len(new), rng.randrange(12)])] = new
        yield changed


JOB = {"prompt": {"a": ["b"]}, "seed": 1, "controls": {"edge": None}, "video": "a.mp4", "guidance_interval": [400, 900]}
THEIRS = {
    "prompt": "a",
    "model_mode": "image2video",
    "vision_path": "a.png",
    "resolution": "480",
    "aspect_ratio": "4,3",
}
JOB_FILES = {
    "a.txt": "a red cube --seed 1\n\na cone\nNegative prompt: fog\nSteps: 2, Size: 32x16\n",
    "a.tsv": 'prompt_template\tsize\tspeed\tlabel:n\tgrid\na {speed} {n:02} {k}\t16x16\tslow\t3\t{"k": [1, 2]}\n',
    "a.parquet": pd.DataFrame({"prompt": ["a", "b"], "seed": [1, 2], "tags": [["x"], None]}).to_parquet(),
    "a.csv": 'name,prompt,seed,fps,controls,control weights\nx.gif,"a, b",1,2.5,depth=a.mp4,depth=1\ny,c,,,,\n',
    "a.json": json.dumps([JOB, THEIRS, {"prompt": "a", "edge": {"control_path": "a.mp4", "weight": 1}}]),
    "a.jsonl": json.dumps(JOB) + '\n{"prompt_file": "b.txt", "domain": "av", "image": "a.png", "count": 2}\n',
    "a.yaml": "- &a\n  prompt: {a: [1, b]}\n  steps: 4\n- <<: *a\n  name: x\n  image: a.png\n- |\n  a cone\n",
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", JOB_FILES)
def test_fuzzed_job_files(tmp_path, name, monkeypatch):
    monkeypatch.setenv("OMNI_MAX_JOBS", "100")
    for file, text in (JOB_FILES | {"a.mp4": "", "a.png": "", "b.txt": "a cube"}).items():
        (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
    assert len(load_jobs(tmp_path / name)) > 1
    for data in mutations((tmp_path / name).read_bytes()):
        (tmp_path / name).write_bytes(data)
        try:
            jobs = load_jobs(tmp_path / name)
        except JobFileError as error:
            assert name in str(error) or "no jobs" in str(error), data
        else:
            assert load_jobs([json.loads(json.dumps(job.as_row())) for job in jobs]) == jobs, data
            assert all((tmp_path / job.name).resolve().is_relative_to(tmp_path) for job in jobs), data


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.webp", "a.gif", "a.mp4"])
def test_fuzzed_metadata(tmp_path, name):
    path, frames, record = (
        tmp_path / name,
        smooth_frames(2, 4, 4),
        metadata_json("image", "mini", {"prompt": "a"}),
    )
    if path.suffix in (".gif", ".mp4"):
        with video_writer(path, 8, None, record) as add:
            add(np.stack(frames))
    else:
        write_image(frames[0], path, record)
    assert read_metadata(path) == json.loads(record)
    for data in mutations(path.read_bytes()):
        path.write_bytes(data)
        try:
            assert isinstance(read_metadata(path)["settings"], dict)
        except ValueError as error:
            assert name in str(error), data
