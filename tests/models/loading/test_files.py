"""Writing a checkpoint's files."""

import signal
from pathlib import Path

import pytest
import torch

from omni_models.loading.files import WeightFiles, staged_weights, write_weights


def save(folder, value):
    with staged_weights(folder) as aside:
        write_weights(aside, {name: torch.full((100,), value) for name in "abc"}, max_shard_size=400)


def test_ctrl_c_between_two_shards_leaves_no_mix_of_old_and_new(tmp_path, monkeypatch):
    save(tmp_path, 1.0)
    replace = Path.replace

    def interrupted(file, target):
        replace(file, target)
        if target.suffix == ".safetensors":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, 2.0)
    assert [tensor[0] for tensor in WeightFiles(tmp_path).read("abc").values()] == [2, 2, 2]
