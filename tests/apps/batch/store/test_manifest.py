"""What a batch's folder holds: which files count as done, what stays the user's, and what it tells others."""

import json
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_pipelines import load_jobs, read_metadata, render_batch
from omni_pipelines.apps.cli import fitting, main
from tests.helpers.adapters import random_adapter
from tests.helpers.batches import (
    SMALL,
    A,
    B,
    C,
    files_in,
    manifest,
    rows_of,
    write_rows,
)
from tests.helpers.checkpoints import WEIGHTS, load, replace_weights


def test_done_follows_the_weights_and_not_their_name(run, folder, tmp_path):
    assert run(A, folder) == "a"
    moved = folder.rename(tmp_path / "moved")
    assert run(A, moved) == run(A, load(moved)) == ""

    config = moved / "scheduler/scheduler_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"solver_order": 1}))
    assert run(A, moved) == "a"
    replace_weights(moved, {key: 2 * tensor for key, tensor in load_file(moved / WEIGHTS).items()})
    with pytest.raises(FileExistsError, match="other weights"):
        run(A, moved)
    assert run(A, moved, overwrite=True) == "a"


def test_done_follows_weights_that_are_edited_in_memory(run, pipe):
    assert (run(A, pipe), run(A, pipe)) == ("a", "")
    pipe.transformer.embed_tokens.weight.data[5] *= -1
    assert (run(A, pipe), run(A, pipe)) == ("a", "")


def test_a_resumed_batch_keeps_its_dtype_and_another_one_renders_again(run, folder_of, out):
    model = folder_of("nano")
    assert run(A, model, torch_dtype=torch.bfloat16) == "a"
    assert run([A, B], model) == "b"
    assert read_metadata(out / "b.png")["dtype"] == "bfloat16"
    assert run([A, B], model, dtype=torch.float32) == "ab"
    assert "dtype" not in read_metadata(out / "b.png")


def test_the_commands_memory_plan_has_no_say_in_a_resumed_dtype(run, folder_of, out, tmp_path):
    def short_of_memory(model, calls, options, **_):
        return {"torch_dtype": torch.bfloat16} | options

    run(A, folder_of("nano"))
    (tmp_path / "jobs.json").write_text(json.dumps([A, B]))
    with mock.patch.object(fitting, "fitted", short_of_memory):
        assert main(["batch", str(tmp_path / "jobs.json"), "-o", str(out), "-m", str(folder_of("nano"))]) == 0
    assert ["dtype" in read_metadata(out / f"{name}.png") for name in "ab"] == [False, False]


def test_no_file_of_the_folder_names_another_folder(run, folder_of, out, tmp_path):
    secret = tmp_path / "Acme Inc"
    model = shutil.copytree(folder_of("nano"), secret / "tuned")
    save_file(random_adapter(0), secret / "style.safetensors")
    Image.new("RGB", (32, 32)).save(secret / "good.png")
    (secret / "bad.png").write_text("no image")
    jobs = [A | {"image": secret / "good.png", "frames": 5}, B | {"image": secret / "bad.png", "frames": 5}]
    jobs.append(C | {"upsample": str(secret / "missing-llm")})
    assert run(jobs, model, lora={secret / "style.safetensors": 1}, shard="1/1") == "a"
    assert "bad.png" in manifest(out)["b.mp4"]["error"]
    assert [path.name for path in out.iterdir() if b"Acme" in path.read_bytes() or b" Inc" in path.read_bytes()] == []


def test_pruning_waits_for_every_successor_and_spares_a_corrected_row(run, ours, out):
    run([A, B])
    first, second = rows_of(out / "metadata.jsonl")
    write_rows(out / "metadata.jsonl", [first, second | {"prompt": "corrected"}])
    successors = [C, C | {"name": "d"}]

    failing = render_batch([C | {"width": 30}], out, ours("nano"), progress=False, prune=True)
    assert "Nothing is removed" in str(failing)
    run(successors, shard="1/2", prune=True)
    assert (out / "a.png").exists()
    run(successors, shard="2/2", prune=True)
    assert sorted(path.stem for path in out.glob("*.png")) == ["b", "c", "d"]
    assert rows_of(out / "metadata.jsonl")[0]["prompt"] == "corrected"


def test_pruning_removes_our_own_files_of_jobs_that_are_gone_and_nothing_else(nano, tmp_path):
    names = ["stays", "class/gone", "edited", "input"]
    render_batch([{"prompt": "a", "name": name, **SMALL} for name in names], tmp_path, nano)
    (tmp_path / "edited.png").write_bytes(bytes((tmp_path / "edited.png").stat().st_size))
    (tmp_path / "mine.png").write_text("mine")
    clip = {"prompt": "a", "name": "clip", "image": tmp_path / "input.png", "frames": 5, **SMALL}
    report = render_batch([{"prompt": "a", "name": "stays", **SMALL}, clip], tmp_path, nano, prune=True)
    assert report.pruned == [tmp_path / "class/gone.png"] and not (tmp_path / "class").exists()
    assert files_in(tmp_path) == ["edited.png", "input.png", "mine.png", "stays.png"]
    assert "gone" not in (tmp_path / "metadata.jsonl").read_text() + (tmp_path / "index.html").read_text()


def test_no_name_leads_out_of_the_folder(nano, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="through a link"):
        render_batch({"prompt": "a", "name": "link/a"}, tmp_path / "out", nano)
    entry = {"omni_batch": 1, "file": "a.png", "status": "done", "settings": {}, "bytes": {"../mine.txt": 4}}
    (tmp_path / "out/manifest.jsonl").write_text(json.dumps(entry))
    with pytest.raises(ValueError, match="not from a batch"):
        render_batch({"prompt": "a"}, tmp_path / "out", nano, prune=True)


def test_each_does_not_take_its_own_results_as_sources(run, out, tmp_path):
    Image.new("RGB", (32, 32)).save(tmp_path / "photo.png")
    job = {"prompt": "a cube", "strength": 1, "steps": 1}
    assert run(load_jobs(job, each=f"{tmp_path}/**/*.png"))
    with pytest.raises(ValueError, match="made itself"):
        run(load_jobs(job, each=f"{tmp_path}/**/*.png"))
