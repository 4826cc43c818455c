import json
import sys
from pathlib import Path

import pytest
from PIL import Image

from omni_pipelines import Judge, read_metadata
from omni_pipelines.apps.cli import main
from omni_pipelines.media.write_image import write_image

PROMPT = "a red cube on the left and a blue cone on the right"


def test_the_best_sample_is_written_with_its_seed(ours, capsys):
    flags = "--judge mini-judge --best-of 4 --steps 1 --seed 0 -o a.png"
    assert main(["generate", PROMPT, *flags.split()]) == 0
    images = ours("mini")(PROMPT, num_images_per_prompt=4, num_inference_steps=1, seed=0)
    scores = Judge.from_pretrained("mini-judge")(images, PROMPT)
    seed = scores.index(max(scores))
    assert f"(seed {seed}, score {max(scores):.4g})" in capsys.readouterr().out
    assert list(Path().iterdir()) == [Path("a.png")] and read_metadata("a.png")["settings"]["seed"] == seed


def test_the_models_own_reasoner_judges_videos(seeing_folder, capsys):
    flags = "--judge reasoner --best-of 3 --count 2 --steps 1 --width 32 --height 32 --frames 5 -o a.mp4"
    assert main(["generate", "a", "-m", str(seeing_folder("nano")), "--ask", "Is it {prompt}?", *flags.split()]) == 0
    assert sorted(map(str, Path().iterdir())) == ["a-1.mp4", "a-2.mp4"]
    assert capsys.readouterr().out.count("score") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--best-of 2", "--best-of needs a --judge"),
        ("--ask physics", "--ask needs a --judge"),
        ("--judge mini-judge --best-of 2 --count 3", "--best-of 2 should be at least --count 3"),
        ("--judge mini-judge --ask physics", "--ask is for a vision LLM"),
        ("--judge motion", "this sample has none"),
    ],
)
def test_faults_name_the_flags(flags, message, capsys):
    assert main(["generate", PROMPT, *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_file_cannot_name_a_judge(capsys):
    Path("jobs.csv").write_text("prompt,judge\na red cube,my_module:score\n")
    assert main(["batch", "jobs.csv", "-o", "out"]) == 1
    assert "'judge' is not a column" in capsys.readouterr().err

    assert main(["generate", PROMPT, "--steps", "1", "-o", "a.png"]) == 0
    record = read_metadata("a.png")
    record["settings"]["judge"] = "my_module:score"
    write_image(Image.open("a.png"), Path("b.png"), json.dumps(record))
    assert main(["generate", "--from", "b.png"]) == 1
    assert "my_module" not in sys.modules and "judge" in capsys.readouterr().err
