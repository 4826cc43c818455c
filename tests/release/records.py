"""Finds the records, and compares results with them."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

ROOT = Path(__file__).parents[2]
RECORDED = Path(__file__).with_name("recorded")


def each_release(having):
    """Runs a test on every release that has this file, since an older one may predate its format."""
    releases = sorted(path for path in RECORDED.iterdir() if (path / having).exists())
    assert releases, f"No record has {having}."
    return pytest.mark.parametrize("release", releases, ids=lambda release: release.name)


def read(path):
    return json.loads(Path(path).read_text())


def assert_same_pixels(actual, expected, name=""):
    """Errors of 1e-6 in every matmul round under one value in 1,000 the other way. Errors of 1e-4 fail."""
    actual, expected = np.asarray(actual, int), np.asarray(expected, int)
    assert actual.shape == expected.shape, name
    difference = np.abs(actual - expected)
    assert difference.max() <= 1, name
    assert difference.mean() < 0.003, name


def digest_of_weights(folder):
    """Hashes the names, shapes and values of a component's tensors, however they are split into files."""
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.shape}".encode() + tensor.tobytes())
    return digest.hexdigest()


def assert_holds(current, released):
    """Every released key keeps its value, at any depth. More keys may be added."""
    if isinstance(released, dict):
        for key, value in released.items():
            assert_holds(current[key], value)
    elif isinstance(released, list):
        for pair in zip(current, released, strict=True):
            assert_holds(*pair)
    else:
        assert current == released
