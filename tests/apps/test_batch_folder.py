"""What a batch's folder holds: which files count as done, what stays the user's, and what it tells others."""

import hashlib
import json
import shutil
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from omni_pipelines import load_jobs, read_metadata, render_batch
from omni_pipelines.apps.batch.replica import Replica, Setup
from omni_pipelines.apps.cli import fitting, main
from tests.apps.test_batch import manifest
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import WEIGHTS, load, replace_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*kept as labels")
SMALL = {"width": 32, "height": 32, "steps": 1, "seed": 0}
A, B, C = ({"name": name, "prompt": f"cube {name}", "colour": "red", **SMALL} for name in "abc")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(ours, out):
    def rendered_names(jobs, model=None, **options):
        report = render_batch(jobs, out, model or ours("nano"), progress=False, **options)
        return "".join(path.stem for path in report.rendered)

    return rendered_names


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    """As Notepad saves it."""
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    path.write_bytes(text.encode("utf-8-sig"))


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


def test_a_replica_refuses_other_weights_than_the_manifests():
    with pytest.raises(OSError, match="differ between its machines"):
        Replica(Setup("mini", {}, None, True, weights_digest="0" * 64))


def test_an_input_that_travels_to_a_replica_keeps_its_name_and_digest(ours, tmp_path):
    photo = tmp_path / "photo.png"
    Image.new("RGB", (32, 32), "red").save(photo)
    jobs, data = load_jobs(A | {"image": photo, "strength": 1}), photo.read_bytes()
    photo.unlink()
    (outcome,) = Replica(Setup(ours("nano"), {}, None, True)).render(jobs, {str(photo): data})
    photo.write_bytes(outcome.files["a.png"])
    record = read_metadata(photo)
    assert record["settings"]["image"] == "photo.png"
    assert record["input_digests"] == {"image": hashlib.sha256(data).hexdigest()}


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


def test_corrections_to_the_index_outlast_new_jobs_and_labels(run, out):
    index = out / "metadata.jsonl"
    run([A, B])
    first, _ = rows_of(index)
    own = {"file_name": "photo.jpg", "prompt": "mine"}
    write_rows(index, [own, first | {"prompt": "ein Würfel", "rating": 5}])  # b's row is deleted.

    for _ in range(2):
        run([A | {"colour": "blue"}, B, C])
        assert rows_of(index) == [
            {"file_name": "a.png", "prompt": "ein Würfel", "seed": 0, "colour": "blue", "rating": 5},
            {"file_name": "c.png", "prompt": "cube c", "seed": 0, "colour": "red"},
            own,
        ]
    index.unlink()
    run([A, B, C])
    assert [row["prompt"] for row in rows_of(index)] == ["cube a", "cube b", "cube c"]


def test_a_correction_is_set_aside_when_its_image_is_replaced(run, out):
    index = out / "metadata.jsonl"
    run(A)
    corrected = rows_of(index)[0] | {"prompt": "a dark cube"}
    write_rows(index, [corrected])
    run(A | {"prompt": "a cone"})
    assert rows_of(index)[0]["prompt"] == "a cone"
    assert [rows_of(path) for path in (out / "kept").iterdir()] == [[corrected]]


def test_a_row_that_a_killed_run_left_outdated_is_no_correction(run, out):
    run(A)
    with mock.patch("omni_pipelines.apps.batch.store.manifest.Manifest.publish"):
        run(A | {"prompt": "a cone"})
    run(A | {"prompt": "a cone"})
    assert rows_of(out / "metadata.jsonl")[0]["prompt"] == "a cone"
    assert not (out / "kept").exists()


def test_overwrite_sets_the_users_own_index_aside(run, out):
    out.mkdir()
    (out / "metadata.jsonl").write_text("mine")
    run(A, overwrite=True)
    assert [path.read_text() for path in (out / "kept").iterdir()] == ["mine"]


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


def test_pruning_only_moves_a_file_that_has_no_recorded_hash(run, out):
    out.mkdir()
    entry = {"omni_batch": 1, "file": "old.png", "status": "done", "settings": {}, "bytes": {"old.png": 4}}
    (out / "manifest.jsonl").write_text(json.dumps(entry))
    (out / "old.png").write_text("edit")
    run(A, prune=True)
    assert not (out / "old.png").exists()
    assert (out / "kept/old-1.png").read_text() == "edit"
