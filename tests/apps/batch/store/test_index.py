"""`metadata.jsonl`: Hugging Face's `datasets` opens it, and corrections to it stay."""

import json
from unittest import mock

import datasets
import pandas as pd
import pytest

from omni_pipelines import read_metadata, reject_samples, render_batch
from tests.helpers.batches import (
    GRID,
    SMALL,
    A,
    B,
    C,
    Scripted,
    indexed,
    pixels,
    rows_of,
    write_rows,
)
from tests.helpers.media import read_clip


def opened(kind, folder):
    cache = folder.with_name(f"{folder.name}-cache")
    return datasets.load_dataset(kind, data_files=f"{folder}/**", split="train", cache_dir=str(cache))


def test_datasets_opens_images_with_their_labels_which_can_change_without_a_render(nano, tmp_path):
    extra = {
        "name": "odd-train",
        "prompt": "é",
        "seed": 5,
        "colour": 7,
        "file_name": "x.jpg",
        "boxes": [{"n": 1}],
        **SMALL,
    }
    render_batch([GRID, extra], tmp_path / "out", nano)
    report = render_batch([GRID, extra | {"shape": "none"}], tmp_path / "out", nano)
    assert not report.rendered
    *solids, odd = opened("imagefolder", tmp_path / "out")
    assert len(solids) == 12
    for row in solids:
        assert row["prompt"] == f"a {row['colour']} {row['shape']}"
        path = tmp_path / f"out/{row['shape']}/{row['colour']}-{row['seed']:03}.png"
        assert (pixels(row["image"]) == pixels(path)).all()
        assert read_metadata(path)["settings"]["prompt"] == row["prompt"]
    assert (odd["colour"], odd["shape"], odd["file_name_label"], odd["boxes"]) == ("7", "none", "x.jpg", [{"n": 1}])


def test_datasets_opens_videos(nano, tmp_path):
    render_batch({"prompt": "a", "frames": 5, "grid": {"motion": ["left", "right"]}, **SMALL}, tmp_path / "out", nano)
    rows = opened("videofolder", tmp_path / "out").cast_column("video", datasets.Video(decode=False))
    assert [(row["motion"], len(read_clip(row["video"]["path"]))) for row in rows] == [("left", 5), ("right", 5)]


def test_the_users_own_metadata_file_is_left_alone(nano, tmp_path):
    mine = '{"file_name": "a.png", "prompt": "a", "seed": 1, "rating": 5}\n'
    (tmp_path / "metadata.jsonl").write_text(mine)
    with pytest.warns(UserWarning, match="No batch wrote"):
        assert render_batch({"prompt": "a", **SMALL}, tmp_path, nano).rendered
    assert (tmp_path / "metadata.jsonl").read_text() == mine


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
    with mock.patch("omni_pipelines.apps.batch.store.records.Records.publish"):
        run(A | {"prompt": "a cone"})
    run(A | {"prompt": "a cone"})
    assert rows_of(out / "metadata.jsonl")[0]["prompt"] == "a cone"
    assert not (out / "kept").exists()


def test_overwrite_sets_the_users_own_index_aside(run, out):
    out.mkdir()
    (out / "metadata.jsonl").write_text("mine")
    run(A, overwrite=True)
    assert [path.read_text() for path in (out / "kept").iterdir()] == ["mine"]


@pytest.mark.filterwarnings("ignore:.*read as cp1252")
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-16", "\r\n"), ("cp1252", "\r\n"), ("utf-8", "\r")])
def test_an_index_stays_ours_however_an_editor_saves_it(run, out, encoding, line_end):
    index = out / "metadata.jsonl"
    run([A, B])
    first, second = rows_of(index)
    first["prompt"] = "ein Würfel"
    text = "".join(json.dumps(row, ensure_ascii=False) + line_end for row in (first, second))
    index.write_bytes(text.encode(encoding))
    reject_samples(out / "b.png")
    assert rows_of(index) == [first]


def test_what_pandas_rounds_or_converts_is_no_correction(run, out):
    index = out / "metadata.jsonl"
    run(A | {"grade": "2"}, judge=Scripted(1 / 3))
    pd.read_json(index, lines=True).assign(rating=5).to_json(index, orient="records", lines=True)
    run(A | {"grade": "3"}, judge=Scripted(0.9))
    assert [(row["score"], row["grade"], row["rating"]) for row in rows_of(index)] == [(0.9, "3", 5)]


def test_a_second_row_for_a_file_leaves_the_index_with_it(run, out):
    index = out / "metadata.jsonl"
    run([A, B])
    further = [{"file_name": name, "prompt": "another caption"} for name in ("a.png", "b.png")]
    write_rows(index, rows_of(index) + further)
    reject_samples(out / "a.png")
    assert list(indexed(out)) == ["b.png"] and rows_of(index)[-1] == further[1]
    assert [rows_of(path) for path in (out / "kept").iterdir()] == [further[:1]]


def test_a_broken_line_is_named_and_kept(run, out):
    index = out / "metadata.jsonl"
    run([A, B])
    index.write_text(index.read_text().replace("cube b", 'a "cube"'))
    with pytest.warns(UserWarning, match=r'no JSON object.*"b\.png"'):
        reject_samples(out / "a.png")
    index.write_text(index.read_text().replace('"cube"', "cube"))
    run([A, B])
    assert [row["prompt"] for row in rows_of(index)] == ["cube a", "a cube"]
