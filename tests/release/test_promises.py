"""Programs and files of every release keep working. record.py wrote the expected values, on the released commit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from omni_pipelines import Cosmos3ImagePipeline, read_metadata, render_batch
from tests.release import interface, jobs

RELEASES = sorted(Path(__file__).with_name("recorded").iterdir())
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def read(path):
    return json.loads(path.read_text())


def assert_same_pixels(actual, expected):
    """Another CPU may round a few values the other way."""
    difference = np.abs(np.asarray(actual, int) - np.asarray(expected, int))
    assert difference.max() <= 1
    assert difference.mean() < 0.01


def broken_calls(released, current):
    """The ways in which a call that fitted the released signature could now fail or mean something else."""
    faults = []
    for place, parameter in enumerate(released):
        kind, name_and_default = parameter.split(" ", 1)
        candidates = current[place : place + 1] if kind.startswith("POSITIONAL") else current
        kept = [other.split(" ", 1)[1] for other in candidates if other.startswith((kind, "POSITIONAL_OR_KEYWORD"))]
        kept += [other.partition("=")[0] for other in kept]  # A required parameter may gain a default.
        if name_and_default not in kept:
            faults.append(f"{parameter} is gone, has moved or has changed")
    for parameter in current:
        if parameter not in released and "=" not in parameter and not parameter.startswith("VAR_"):
            faults.append(f"{parameter} is new and required")
    return faults


def test_exported_names_keep_their_signatures(release):
    faults = {}
    for name, released in read(release / "names.json").items():
        found = interface.find(name)
        if released is not None:
            faults[name] = broken_calls(released, interface.signature_of(found))
    assert {name: fault for name, fault in faults.items() if fault} == {}
    for package in interface.PACKAGES:
        exported = {name.split(".")[1] for name in read(release / "names.json") if name.startswith(package)}
        assert exported <= set(interface.find(package).__all__)


def test_the_command_keeps_its_flags_and_their_choices(release):
    for command, released in read(release / "flags.json").items():
        current = interface.flags_of(command)
        for flag, choices in released.items():
            assert set(choices) <= set(current[flag]), f"omni {command} {flag}"


def test_the_demo_keeps_its_routes(release):
    current = interface.demo_routes()
    for route, released in read(release / "routes.json").items():
        parameters = released["parameters"]
        assert current[route]["parameters"][: len(parameters)] == parameters
        assert current[route]["results"] == released["results"]


@pytest.mark.parametrize("name", jobs.PICTURES | jobs.CLIPS)
def test_a_seed_keeps_its_picture(release, name):
    assert_same_pixels(jobs.pixels_of(name), np.load(release / "pixels.npz")[name])


@pytest.mark.parametrize("name", jobs.TEXTS)
def test_a_seed_keeps_its_text(release, name):
    assert jobs.tokens_of(name) == read(release / "tokens.json")[name]


def test_pictures_and_clips_keep_their_settings(release):
    for name, record in read(release / "metadata.json").items():
        assert record.items() <= read_metadata(release / "media" / name).items()


def test_a_saved_picture_is_made_again(release, tmp_path):
    assert interface.omni("generate", "--from", release / "media/picture.jpg", "-o", tmp_path / "again.png") == 0
    assert_same_pixels(Image.open(tmp_path / "again.png"), Image.open(release / "media/picture.png"))


def test_a_batch_folder_resumes_without_rendering(release, tmp_path):
    folder = shutil.copytree(release / "batch", tmp_path / "batch")
    report = render_batch(jobs.BATCH, folder, progress=False)
    assert (len(report.skipped), report.rendered, report.failed) == (len(jobs.BATCH), [], {})
    for path in report.skipped:
        assert path.read_bytes() == (release / "batch" / path.name).read_bytes()


@pytest.mark.parametrize("method", ["seacache", "cache-dit", "steps"])
def test_step_cache_files_open(release, method):
    path = release / f"caches/{method}.json"
    used = jobs.load()("a cube", height=32, width=32, step_cache=path).cache
    assert used["method"] == method
    for part in ("settings", "calibrator"):
        assert read(path).get(part, {}).items() <= used.get(part, {}).items()


def test_a_saved_checkpoint_opens_with_its_defaults(release, tmp_path):
    jobs.load().save_pretrained(tmp_path)
    shutil.copytree(release / "checkpoint", tmp_path, dirs_exist_ok=True)
    images = Cosmos3ImagePipeline.from_pretrained(tmp_path)(**jobs.PICTURES["defaults"]).images
    assert_same_pixels(np.stack(images), np.load(release / "pixels.npz")["defaults"])
