import shutil
from pathlib import Path

import pytest

from omni_pipelines import ArgumentError, reject_samples, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.batches import A, B, Scripted, contents, files_in, indexed, manifest


def test_a_rejected_sample_leaves_the_index_at_once_and_the_next_run_replaces_it(run, out, capsys):
    jobs = [A | {"name": "cubes/a"}, B]
    run(jobs)
    first = (out / "cubes/a.png").read_bytes()
    for _ in range(2):
        assert main(["reject", str(out / "cubes/a.png")]) == 0
        assert "rejected/attempt-1/cubes/a.png" in capsys.readouterr().out
        assert list(indexed(out)) == ["b.png"]
    assert run(jobs) == "a" and run(jobs) == ""
    assert list(indexed(out)) == ["cubes/a.png", "b.png"]
    assert contents(out)["rejected/attempt-1/cubes/a.png"] == first != contents(out)["cubes/a.png"]


def test_it_uses_up_no_attempt_and_no_threshold_brings_it_back(run, out):
    run(A, judge=Scripted(0.1, 0.9), min_score=0.5, attempts=2)
    reject_samples(out / "a.png")
    assert run(A, judge=Scripted(0.2), min_score=0.5, attempts=2) == ""
    assert [sample["score"] for sample in manifest(out)["a.png"]["rejected"]] == [0.1, 0.9, 0.2]
    run(A, judge=Scripted(), min_score=0.15, attempts=2)
    assert indexed(out) == {"a.png": 0.2}


def test_an_edited_file_is_moved_as_it_is(run, out):
    run(A)
    (out / "a.png").write_bytes(b"edited")
    assert [path.read_bytes() for path in reject_samples([out / "a.png"])] == [b"edited"]
    assert run(A, prune=True) == "a"


@pytest.mark.parametrize("wrong", ["c.png", "index.html", "../elsewhere.png", "b.png"])
def test_one_wrong_name_moves_nothing(run, out, wrong):
    run([A, B])
    (out / "b.png").unlink()
    with pytest.raises(ArgumentError, match=Path(wrong).name):
        reject_samples([out / "a.png", out / wrong])
    assert files_in(out) == ["a.png"]


def test_the_users_own_page_is_not_replaced(run, out):
    run(A)
    (out / "index.html").write_text("mine")
    with pytest.raises(FileExistsError, match="no batch wrote it"):
        reject_samples(out / "a.png")
    assert (out / "index.html").read_text() == "mine" and files_in(out) == ["a.png"]


def test_a_busy_folder_is_refused(nano, out):
    def reject(result):
        with pytest.raises(OSError, match="Another run"):
            reject_samples(result.files)

    assert render_batch(A, out, nano, progress=reject).rendered


def test_a_shards_folder_can_still_be_merged(run, nano, out, tmp_path):
    for number in "12":
        render_batch([A, B], tmp_path / number, nano, shard=f"{number}/2")
    reject_samples(tmp_path / "1/a.png")
    for number in "12":
        shutil.copytree(tmp_path / number, out, dirs_exist_ok=True)
    assert run([A, B]) == "a"
    assert manifest(out)["a.png"]["attempt"] == 2 and list(indexed(out)) == ["a.png", "b.png"]
