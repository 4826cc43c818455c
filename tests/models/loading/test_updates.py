"""A built-in checkpoint that is stored as an update of another."""

import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from omni_models.loading.files import WEIGHTS, locate
from omni_models.loading.updates import UPDATE, merged, write_update
from omni_pipelines.media.weights import weights_digest

FILE = f"transformer/{WEIGHTS}.safetensors"


def test_merging_gives_back_the_weights_and_takes_other_files_from_the_base(tmp_path):
    base, folder = tmp_path / "base", tmp_path / "tuned"
    for home in (base, folder):
        (home / "transformer").mkdir(parents=True)
        (home / "transformer/config.json").write_text(home.name)
    (base / "shared.json").write_text("base")
    old = {"frozen": torch.randn(4, 8).half(), "tuned": torch.randn(4, 8).half(), "gain": torch.ones(8).half()}
    change = 0.1 * torch.randn(4, 8) * torch.arange(4)[:, None]
    new = old | {"tuned": old["tuned"] + change, "gain": torch.rand(8), "added": torch.randn(2, 3)}
    save_file(old, base / FILE)
    write_update(folder, base, new)

    whole = merged(folder)
    torch.testing.assert_close(load_file(whole / FILE), new, atol=6e-3, rtol=0, check_dtype=False)
    assert "frozen" not in load_file(folder / UPDATE) and not (whole / UPDATE).exists()
    assert [(whole / name).read_text() for name in ("transformer/config.json", "shared.json")] == ["tuned", "base"]


def test_another_process_merges_the_same_bytes_and_leaves_nothing_behind():
    code = "from omni_models.loading.files import locate; print(locate('mini-world', []), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        theirs = Path(other.stdout.readline().strip())
        assert weights_digest(theirs) == weights_digest(locate("mini-world", [])) != weights_digest(locate("mini", []))
        other.communicate("\n")
    assert not theirs.parent.exists()
