"""Real gloo processes on loopback, against one process."""

import numpy as np
import pytest
from PIL import Image

from omni_pipelines import Cosmos3ImagePipeline, Parallelism
from omni_pipelines.apps.cli import main
from tests.helpers.processes import run_ranks


@pytest.mark.parametrize("count", [2, 4])
def test_every_plan_equals_one_process(folder_of, count):
    run_ranks(count, "tests.helpers.ranks", "agree", folder_of("nano"))


def test_ranks_that_disagree_stop_fail_or_die(folder_of):
    run_ranks(2, "tests.helpers.ranks", "faults", folder_of("nano"))


def test_the_command_shares_the_call_and_writes_one_file(tmp_path):
    command = ["generate", "a red cube", "--steps", "3", "--seed", "1", "-o"]
    outputs = run_ranks(2, "omni_pipelines.apps.cli", *command, tmp_path / "shared.png", "--shard-weights")
    assert ["Wrote" in output for output in outputs] == [True, False]
    assert main([*command, str(tmp_path / "alone.png")]) == 0
    alone, shared = (np.asarray(Image.open(path), int) for path in sorted(tmp_path.iterdir()))
    assert abs(alone - shared).max() <= 1


def test_without_torchrun(capsys):
    with pytest.raises(ValueError, match="torchrun"):
        Cosmos3ImagePipeline.from_pretrained("mini", parallel=Parallelism())
    assert main(["generate", "a", "--shard-weights"]) == 1 and "torchrun" in capsys.readouterr().err
