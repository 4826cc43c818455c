"""Macs and Windows, as far as they can be tested on Linux. tests/gpu/mac_checks.py has the device's side."""

import ast
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

from omni_kernels.cpu import build
from omni_models.runtime import memory
from omni_pipelines.cosmos3.auto_placement import Limits

ROOT = Path(__file__).parent.parent
PACKAGES = ("omni_pipelines", "models/omni_models", "kernels/omni_kernels")
NOT_ON_WINDOWS = {"fcntl", "grp", "pty", "pwd", "readline", "resource", "termios", "tty", "triton"}


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_the_install_needs_neither_triton_nor_a_compiler(platform, tmp_path):
    dependencies = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    names = {one.name for one in dependencies if not one.marker or one.marker.evaluate({"sys_platform": platform})}
    assert "torch" in names and "triton" not in names
    with mock.patch("sys.platform", platform), mock.patch.object(build, "compile_library") as compile_library:
        assert "written for Linux" in build.build(tmp_path)
    compile_library.assert_not_called()


def test_only_the_triton_kernels_import_what_windows_lacks():
    paths = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if "triton" not in path.name]
    imports = [(path, node) for path in paths for node in ast.parse(path.read_bytes()).body]
    modules = [(path, node.module) for path, node in imports if isinstance(node, ast.ImportFrom)]
    modules += [(path, one.name) for path, node in imports if isinstance(node, ast.Import) for one in node.names]
    assert len(modules) > 1000
    assert [(path, name) for path, name in modules if name.partition(".")[0] in NOT_ON_WINDOWS] == []


@pytest.mark.parametrize(("available", "free"), [(100, 9), (3, 5)])
def test_a_mac_gets_its_gpu_and_what_both_metal_and_the_host_can_spare(monkeypatch, available, free):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    answers = {"recommended_max_memory": 12, "driver_allocated_memory": 5, "current_allocated_memory": 3}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.mps, name, mock.Mock(return_value=answer))
    monkeypatch.setattr("psutil.virtual_memory", lambda: mock.Mock(available=available))
    assert memory.best_device() == torch.device("mps")
    assert memory.free_bytes(memory.best_device()) == free
    assert Limits.read(None).device.type == Limits.read({"mps": "8GiB"}).device.type == "mps"  # for "auto"
    assert memory.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)."))
