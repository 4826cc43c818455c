"""Folders of the manifest's version 1. tests/release has those that the releases wrote."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from omni_pipelines import load_jobs, read_metadata, render_batch
from omni_pipelines.media.files import json_digest
from tests.helpers.adapters import random_adapter
from tests.helpers.batches import (
    A,
    B,
    manifest,
)


def test_version_1_is_checked_by_its_paths_and_then_loses_them(run, folder, out, tmp_path):
    adapter = tmp_path / "style.safetensors"
    save_file(random_adapter(0), adapter)
    options = {"lora": {str(adapter): 0.5}}
    run(A, folder, torch_dtype=torch.bfloat16, **options)
    (job,), keyed = load_jobs(A), {"model": str(folder), "cache": None, "metadata": True, **options}
    key = hashlib.sha256(json.dumps([keyed, "image", job.arguments], sort_keys=True).encode()).hexdigest()[:32]
    weights = {"adapters": [hashlib.sha256(adapter.read_bytes()).hexdigest()]}
    old = manifest(out)["a.png"] | keyed | {"omni_batch": 1, "key": key, "weights": weights}
    (out / "manifest.jsonl").write_text(json.dumps(old) + "\n")

    with pytest.raises(FileExistsError, match="other weights"):
        run(A, shutil.copytree(folder, tmp_path / "other" / folder.name), **options)
    assert run([A, B], folder, **options) == "b"
    assert read_metadata(out / "b.png")["dtype"] == "bfloat16"
    assert str(tmp_path) not in (out / "manifest.jsonl").read_text()


def test_pruning_only_moves_a_file_that_has_no_recorded_hash(run, out):
    out.mkdir()
    entry = {"omni_batch": 1, "file": "old.png", "status": "done", "settings": {}, "bytes": {"old.png": 4}}
    (out / "manifest.jsonl").write_text(json.dumps(entry))
    (out / "old.png").write_text("edit")
    run(A, prune=True)
    assert not (out / "old.png").exists()
    assert (out / "kept/old-1.png").read_text() == "edit"


def test_a_file_that_got_an_underscore_for_its_slash_stays_done(tmp_path):
    (job,) = load_jobs({"prompt": "a", "name": "cats/a"})
    key = json_digest([{"model": "mini", "cache": None, "metadata": True}, "image", job.arguments])
    entry = {"omni_batch": 1, "file": "cats_a.png", "status": "done", "key": key, "bytes": {"cats_a.png": 3}}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(entry | {"settings": job.arguments}))
    (tmp_path / "cats_a.png").write_text("png")
    assert render_batch(job, tmp_path, prune=True).skipped == [tmp_path / "cats_a.png"]


def test_a_manifest_of_version_1_opens_and_a_later_one_is_refused(tmp_path):
    line = '{"omni_batch": 1, "file": "a.png", "status": "done", "key": "b00a882c58a16e8c39fcf2df14826290", '
    line += '"settings": {}, "bytes": {"a.png": 3}}'
    (tmp_path / "manifest.jsonl").write_text(line)
    (tmp_path / "a.png").write_text("png")
    job = {"name": "a", "prompt": "a cube", "seed": 1, "steps": 2}
    assert render_batch(job, tmp_path, "mini").skipped == [tmp_path / "a.png"]
    (tmp_path / "manifest.jsonl").write_text(line.replace(": 1", ": 3"))
    with pytest.raises(ValueError, match="Upgrade"):
        render_batch(job, tmp_path, "mini")
    (tmp_path / "manifest.jsonl").write_text(line.replace('{"a.png": 3}', "3"))
    with pytest.raises(ValueError, match="line 1 is not from a batch"):
        render_batch(job, tmp_path, "mini")
