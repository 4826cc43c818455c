"""`webdataset` and `datasets` read what was rendered."""

import json
import shutil

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from omni_pipelines import export_batch
from tests.helpers.batches import pixels, rows_of, write_rows
from tests.helpers.exports import load, read_tars


def by_name(rows):
    return {row["file_name"]: row for row in rows}


def exported_rows(folder, format):
    """Each split's rows as `datasets` gives them, under the names of the Parquet columns."""
    rows = [row for split in load(folder).values() for row in split]
    if format == "parquet":
        return by_name(rows)
    fields = {"image": "png", "video": "mp4", "actions": "actions.json"}
    return by_name({name: row.get(field) for name, field in fields.items()} | row["json"] for row in rows)


def test_webdataset_reads_each_image_with_its_prompt_and_labels(solids, out):
    largest = max(path.stat().st_size for path in solids.rglob("*.png"))
    export_batch(solids, out, shard_megabytes=3.1 * largest / 10**6)
    assert sorted(path.name for path in out.glob("*.tar")) == [f"train-00000{number}.tar" for number in range(4)]
    samples, rows = read_tars(out), rows_of(solids / "metadata.jsonl")
    assert by_name(sample["json"] for sample in samples) == by_name(rows)
    assert len({sample["__key__"] for sample in samples}) == 12
    assert [sample["json"] for sample in samples] != rows  # A grid's order would put one class in each shard.
    for sample in samples:
        assert sample["txt"] == sample["json"]["prompt"]
        assert np.array_equal(pixels(sample["png"]), pixels(solids / sample["json"]["file_name"]))


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_datasets_reads_the_splits_whatever_the_user_has_written_in_the_index(solids, out, format):
    rows = rows_of(solids / "metadata.jsonl")
    rows[0] |= {"prompt": "un cube très rouge", "colour": 7, "box": [1, 2.5], "big": 2**60 + 1, "odd": {}}
    rows[1] |= {"note": {"a": [1], "b": None}, "big": 0.5, "huge": 10**30, "weight": 1, "seed": 2**63 - 1}
    rows[2] |= {"note": {"b": True}, "box": [], "weight": 0.25, "nan": float("nan"), "no: #yaml": "x"}
    write_rows(solids / "metadata.jsonl", rows)
    report = export_batch(solids, out, format, split=0.7, shard_megabytes=0.01)

    assert {name: len(split) for name, split in load(out).items()} == report.samples == {"train": 8, "test": 4}
    found = exported_rows(out, format)
    first, second, third = (found[row["file_name"]] for row in rows[:3])
    assert [first[name] for name in ("prompt", "colour", "box", "odd")] == ["un cube très rouge", "7", [1, 2.5], "{}"]
    assert [first["big"], second["big"], second["huge"]] == [str(2**60 + 1), "0.5", str(10**30)]
    assert [second["note"], third["note"]] == [{"a": [1], "b": None}, {"a": None, "b": True}]
    assert [second["seed"], second["weight"], third["weight"], third["nan"]] == [2**63 - 1, 1, 0.25, None]
    for name, row in found.items():
        assert np.array_equal(pixels(row["image"]), pixels(solids / name))


@pytest.mark.parametrize("format", ["webdataset", "parquet"])
def test_images_and_videos_with_their_actions_share_a_data_set(solids, episodes, out, format):
    shutil.copy(solids / "cube/red-001.png", episodes / "mine.png")
    with (episodes / "metadata.jsonl").open("a") as index:
        index.write('{"file_name": "mine.png"}\n')
    export_batch(episodes, out, format)
    found = exported_rows(out, format)
    assert found["mine.png"]["video"] is found["mine.png"]["actions"] is found["long.mp4"]["image"] is None
    assert np.array_equal(pixels(found["mine.png"]["image"]), pixels(episodes / "mine.png"))
    for name in ("given", "a/plan.v1", "long"):
        assert found[f"{name}.mp4"]["video"]["bytes"] == (episodes / f"{name}.mp4").read_bytes()
        expected = json.loads((episodes / f"{name}.actions.json").read_bytes())
        np.testing.assert_allclose(found[f"{name}.mp4"]["actions"], expected, rtol=1e-6)


def test_a_parquet_file_stands_alone_has_small_row_groups_and_keeps_a_label_named_image(solids, out, monkeypatch):
    monkeypatch.setattr("omni_pipelines.apps.batch.export.shards._GROUP_ROWS", 5)
    rows = rows_of(solids / "metadata.jsonl")
    write_rows(solids / "metadata.jsonl", [row | {"image": "a", "image_label": "b"} for row in rows])
    export_batch(solids, out, "parquet")
    (file,) = out.glob("*.parquet")
    assert pq.read_metadata(file).num_row_groups == 3
    row = datasets.Dataset.from_parquet(str(file), cache_dir=str(out.with_name("cache")))[0]
    assert (row["image"].size, row["image_label_label"], row["image_label"]) == ((32, 32), "a", "b")
