import json
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

from omni_pipelines.apps.cli import main
from tests.helpers.media import smooth_frames, write_clip


def settings_of(path):
    with Image.open(path) as image:
        return json.loads(image.info["omni"])["settings"]


def test_generate_draws_with_mini_and_keeps_an_existing_file(ours, tmp_path, capsys):
    for seed in (3, 4):
        assert main(["generate", "a red cube", "-o", "cube.png", "--seed", str(seed), "--device", "cpu"]) == 0
    printed = capsys.readouterr()
    assert f"{tmp_path / 'cube_2.png'} (seed 4)" in printed.out and "miniature" in printed.err
    assert np.array_equal(Image.open("cube.png"), ours("mini")("a red cube", seed=3).images[0])


def test_flags_reach_the_pipeline(folder_of):
    flags = (
        "--width 32 --height 16 --steps 2 --guidance 2.5 --flow-shift 4 --guidance-interval 400 1000 --seed 5 --count 2"
    )
    assert main(["generate", "None", "--negative-prompt", "dark", "-m", str(folder_of("edge")), *flags.split()]) == 0
    expected = {"prompt": "None", "negative_prompt": "dark", "width": 32, "height": 16, "num_inference_steps": 2}
    expected |= {"guidance_scale": 2.5, "flow_shift": 4, "guidance_interval": [400, 1000], "seed": 6}
    assert settings_of("output-2.png").items() >= expected.items()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_prompt_files_as_people_save_them(tmp_path, encoding):
    (tmp_path / "prompt.txt").write_bytes("a café\r\ntable\r\n".encode(encoding))
    assert main(["generate", "--prompt-file", "prompt.txt", "--steps", "1"]) == 0
    assert settings_of("output.png")["prompt"] == "a café\ntable"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Say what to draw"),
        (["a", "-o", "out.txt"], ".png"),
        (["a", "-o", "broken.json/out.png"], "Cannot write"),
        (["a", "--width", "70"], "--width should be a multiple of 8, such as 64 or 72"),
        (["a", "--chunk-size", "4"], "--chunk-size does not apply to image"),
        (["a", "--frames", "5", "-o", "out.png"], ".mp4"),
        (["a", "--sound"], "--sound cannot work"),
        (["a", "--image", "absent.png"], "no file absent.png"),
        (["a", "--actions", "broken.json"], "--domain"),
        (["a", "--control", "edge", "--control-weight", "edge"], "NAME=NUMBER"),
        (["a", "--model", "minni"], "built-in"),
        (["a", "--model", "minni", "--steps", "0"], "--steps should be"),  # found before the model is looked for
        (["a", "--model", "minni", "--domain", "umii"], "Did you mean 'umi'"),
        (["a", "--model", "minni", "--control", "depth=absent.mp4"], "no file absent.mp4"),
        (["a", "--device", "abacus"], "--device"),
        (["a", "--prompt-file", "broken.json"], "not both"),
        (["--prompt-file", "broken.json"], "broken.json is not valid JSON"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--prompt-file", "nul.txt"], "NUL character"),
    ],
)
def test_errors_are_one_clear_line(tmp_path, capsys, arguments, message):
    (tmp_path / "broken.json").write_text("{")
    (tmp_path / "nul.txt").write_text("a red cubes\0")
    assert main(["generate", *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_an_untrained_size_is_said_before_the_weights_load(folder, capsys):
    command = ["generate", "a", "-m", str(folder), "--width", "1920", "--height", "1088", "--steps", "1"]
    next(folder.glob("vae/*.safetensors")).unlink()
    assert main(command) == 1 and capsys.readouterr().err.count("not made for more pixels") == 1


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "omni_pipelines.apps.cli", "generate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--steps" in result.stdout and " torch" not in result.stderr


SMALL = "--width 80 --height 48"


@pytest.mark.parametrize(
    ("flags", "pipeline", "frames", "expected"),
    [
        (f"{SMALL} --frames 5 --fps 29.97 --sound", "video", 5, {"enable_sound": True, "fps": 29.97}),
        (f"{SMALL} --frames 5 --image start.png", "video", 5, {"image": "start.png"}),
        (
            f"{SMALL} --frames 9 --video in.mp4 --keep last --keep-frames 0",
            "video",
            9,
            {"condition_video_keep": "last"},
        ),
        (
            f"{SMALL} --video in.mp4 --control depth=in.mp4 --control edge --control-weight edge=1 "
            "--control-weight depth=3 --control-guidance 2 --chunk-frames 5 --overlap 1 --start-frames 1 "
            "--edge-threshold low",
            "transfer",
            9,
            {"controls": {"edge": None, "depth": "in.mp4"}, "control_weights": {"edge": 1, "depth": 3}},
        ),
        ("--domain pusht --image start.png --actions moves.json", "action", 5, {"mode": "forward_dynamics"}),
        ("--domain pusht --video in.mp4 --view-point wrist_view", "action", 9, {"mode": "inverse_dynamics"}),
        ("--domain av --image start.png --chunk-size 4 --resolution-tier 256", "action", 5, {"mode": "policy"}),
    ],
)
def test_every_mode(folder_of, tmp_path, flags, pipeline, frames, expected):
    write_clip("in.mp4", smooth_frames(9))
    smooth_frames(1)[0].save("start.png")
    (tmp_path / "moves.json").write_text(json.dumps([[0, 1]] * 4))
    assert main(["generate", "a", "-m", str(folder_of("nano")), "--steps", "2", *flags.split()]) == 0
    with av.open("output.mp4") as file:
        record = json.loads(file.metadata["comment"])
        assert (record["pipeline"], file.streams.video[0].frames) == (pipeline, frames)
    assert record["settings"].items() >= expected.items()
    assert (tmp_path / "output.actions.json").exists() == (expected.get("mode") in ("inverse_dynamics", "policy"))
