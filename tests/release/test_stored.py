"""What users stored with any release opens, whole, and no finished work is done again."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from omni_models.loading.files import BUILTIN
from omni_pipelines import read_metadata, reject_samples, render_batch
from omni_pipelines.media.weights import weights_digest
from tests.helpers.batches import Scripted
from tests.release import interface, jobs
from tests.release.records import ROOT, assert_holds, assert_same_pixels, digest_of_weights, each_release, read


def writing_times(*patterns):
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in Path().glob(pattern)}


def read_rows(path, key):
    return {row[key]: row for row in map(json.loads, path.read_text().splitlines())}


def read_adapter(folder):
    """Joins the B matrices. They start at zero, so they hold nothing but what was learnt."""
    tensors = load_file(folder / jobs.ADAPTER)
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors) if "lora_B" in name])


@each_release(having="metadata.json")
def test_images_and_videos_keep_their_settings(release):
    for name, record in read(release / "metadata.json").items():
        assert_holds(read_metadata(release / "media" / name), record)


@each_release(having="media")
def test_a_saved_image_is_generated_again(copy):
    (source,) = copy.glob("media/*.jpg")
    assert interface.omni("generate", "--from", source, "-o", "again.png") == 0
    assert_same_pixels(Image.open("again.png"), Image.open(source.with_suffix(".png")))


@each_release(having="media/edit.png")
def test_a_saved_edit_is_generated_again_with_its_adapter_input_and_scheduler(copy):
    assert interface.omni("generate", "--from", "media/edit.png", "-o", "again.png") == 0
    assert_same_pixels(Image.open("again.png"), Image.open("media/edit.png"))
    saved, again = read_metadata("media/edit.png"), read_metadata("again.png")
    assert again["input_digests"] == {"image": hashlib.sha256(Path("media/image.png").read_bytes()).hexdigest()}
    assert again["adapters"][0]["digest"] == saved["adapters"][0]["digest"]


@each_release(having="batch")
def test_a_batch_resumes_without_rendering(release, copy):
    manifest = read_rows(release / "batch/manifest.jsonl", "file")
    before = writing_times("batch/**/*.png", "batch/**/*.mp4")
    report = render_batch("jobs.jsonl", "batch", progress=False)
    assert (len(report.skipped), len(report.rendered)) == (len(manifest), 0)
    assert writing_times("batch/**/*.png", "batch/**/*.mp4") == before

    current = read_rows(copy / "batch/manifest.jsonl", "file")
    for name, row in manifest.items():
        assert_holds(current[name], {key: row[key] for key in row.keys() & {"status", "seed", "labels"}})


@each_release(having="batch")
def test_a_batch_is_upgraded_in_place_and_keeps_a_corrected_caption(release, copy):
    index = Path("batch/metadata.jsonl")
    if index.exists():
        index.write_text(index.read_text().replace('"a red cube"', '"a crimson cube"'))
    for _ in ("as released", "as upgraded"):
        assert not render_batch("jobs.jsonl", "batch", progress=False, prune=True).rendered

    for entry in read_rows(Path("batch/manifest.jsonl"), "file").values():
        assert entry["omni_batch"] == 2 and "version_1" not in entry
        assert entry["weights"]["digest"] == weights_digest(BUILTIN / "mini")
        assert entry["settings"].get("image") in (None, "image.png")
    assert ("a crimson cube" in index.read_text()) == (release / "batch/metadata.jsonl").exists()


@each_release(having="batch")
def test_a_batch_is_curated_without_rendering(release, copy):
    before = sorted(writing_times("batch/**/*.png", "batch/**/*.mp4").values())
    judge = Scripted(*[0.5] * len(before))
    report = render_batch("jobs.jsonl", "batch", progress=False, judge=judge, min_score=1)
    assert len(report.rejected) == len(before)
    report = render_batch("jobs.jsonl", "batch", progress=False, judge=judge, min_score=0)
    assert len(report.skipped) == len(report.scores) == len(before)
    assert sorted(writing_times("batch/**/*.png", "batch/**/*.mp4").values()) == before


@each_release(having="batch")
def test_a_batchs_sample_is_rejected_by_hand_and_replaced(release, copy):
    sample = Path("batch/a-red-cube-763b8942a2.png")
    original = sample.read_bytes()
    (moved,) = reject_samples(sample)
    assert render_batch("jobs.jsonl", "batch", progress=False).rendered == [sample]
    assert moved.read_bytes() == original != sample.read_bytes()


@each_release(having="batch")
def test_a_batchs_jobs_stay_done_while_another_job_file_runs_in_its_folder(release, copy):
    other = {"prompt": "a cone", "height": 32, "width": 32, "steps": 1}
    assert render_batch(other, "batch", progress=False).rendered
    assert '"/' not in Path("batch/manifest.jsonl").read_text()
    assert not render_batch("jobs.jsonl", "batch", progress=False).rendered
    changed = Path("jobs.jsonl").read_text().replace('"seed": 1,', '"seed": 1, "name": "a-red-cube-763b8942a2",')
    Path("jobs.jsonl").write_text(changed.replace('"a red cube"', '"a blue cube"'))
    assert len(render_batch("jobs.jsonl", "batch", progress=False).rendered) == 1


@each_release(having="caches")
@pytest.mark.parametrize("method", ["seacache", "cache-dit", "steps"])
def test_step_cache_files_open(release, method):
    path = release / f"caches/{method}.json"
    used = jobs.load()("a cube", height=32, width=32, step_cache=path).cache
    assert_holds(used, {key: value for key, value in read(path).items() if key != "omni_cache"})


@each_release(having="checkpoint")
def test_a_saved_checkpoint_opens_with_its_defaults(release, tmp_path):
    jobs.load().save_pretrained(tmp_path / "released")
    shutil.copytree(release / "checkpoint", tmp_path / "released", dirs_exist_ok=True)
    pipe = jobs.load(model=tmp_path / "released")
    assert_same_pixels(np.stack(pipe(**jobs.IMAGES["defaults"]).images), np.load(release / "pixels.npz")["defaults"])

    pipe.save_pretrained(tmp_path / "again")
    defaults = read(release / "checkpoint/omni_defaults.json")
    del defaults["format_version"]
    assert_holds(read(tmp_path / "again/omni_defaults.json"), defaults)


@each_release(having="weights.json")
def test_saved_weights_keep_their_names_and_values(release, tmp_path):
    """This shows that the weights which the test above opens are the released ones."""
    jobs.load().save_pretrained(tmp_path)
    for part, digest in read(release / "weights.json").items():
        assert digest_of_weights(tmp_path / part) == digest


@pytest.fixture
def no_encoding(monkeypatch):
    monkeypatch.setattr("omni_pipelines.Cosmos3Pipeline.encode", lambda *_: pytest.fail("Encoded again"))


@each_release(having="training")
def test_a_training_run_is_checked_by_its_old_digest_and_then_by_the_whole_one(release, copy):
    def assert_refused_with_another_image():
        original = Path("batch/cones/green.png").read_bytes()
        Image.new("RGB", (48, 32)).save("batch/cones/green.png")
        with pytest.raises(ValueError, match="differs in `data`"):
            jobs.train()
        Path("batch/cones/green.png").write_bytes(original)

    assert_refused_with_another_image()
    jobs.train()
    assert read("training/training.json")["omni_training"] == 2
    assert_refused_with_another_image()


@each_release(having="training")
def test_a_finished_training_run_is_not_trained_again(release, copy, no_encoding):
    before = writing_times("training/checkpoint-*/*")
    result = jobs.train()
    assert writing_times("training/checkpoint-*/*") == before
    assert not Path("training/.latents").exists() and not Path("training/kept").exists()
    assert np.array_equal(read_adapter(result.path.parent), read_adapter(release / "training"))


@each_release(having="training")
def test_an_interrupted_training_run_ends_like_the_unbroken_one(release, copy, no_encoding):
    run, unbroken = copy / "training", release / "training"
    shutil.rmtree(run / "checkpoint-4")
    (run / jobs.ADAPTER).unlink()
    (run / "training.json").unlink()
    # A run that started over would reach the same weights, but it would not report these losses.
    record = run / "checkpoint-2/training.json"
    record.write_text(json.dumps(read(record) | {"losses": [8.0, 9.0]}))
    # Today's rules would find this example, and repeat it. The run has to go on with those that it began with.
    shutil.copytree("batch/cones", "batch/3_more")
    Path("batch/3_more/green.txt").write_text("a green cone")

    assert jobs.train().losses == jobs.train().losses
    losses = [8.0, 9.0, *read(unbroken / "training.json")["losses"][2:]]
    assert read(run / "training.json")["losses"] == pytest.approx(losses, rel=1e-4)
    expected = read_adapter(unbroken)
    assert np.linalg.norm(read_adapter(run) - expected) < 3e-4 * np.linalg.norm(expected)  # Adam magnifies rounding.


@each_release(having="gpu.json")
def test_a_gpu_report_resumes_without_the_stages_that_passed(release, copy):
    """With no time to spend, `make gpu`'s program starts no stage, and names those that remain."""
    Path("outputs").mkdir()
    shutil.copy("gpu.json", "outputs")
    command = [sys.executable, "-m", "benchmarks.gpu", "--minutes", "0"]
    said = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True)
    passed = read(release / "gpu.json")["stages"]
    words = set(re.findall(r"[\w-]+", said))
    assert "kernel-checks" in words
    assert words.isdisjoint(passed)
    assert_holds(read("outputs/gpu.json")["stages"], passed)
