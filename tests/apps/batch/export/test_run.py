import json
import os
import signal
from pathlib import Path

import pytest

from omni_pipelines import export_batch, render_batch
from omni_pipelines.apps.batch.export.samples import Sample
from omni_pipelines.apps.cli import main
from tests.helpers.batches import GRID, manifest, rows_of, write_rows
from tests.helpers.caps import files_capped
from tests.helpers.exports import names_in, read_tars
from tests.helpers.processes import running, status_of

RELEASES = sorted(Path(__file__).parents[3].glob("release/recorded/*/batch"))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_kept_samples_are_exported_and_the_batch_is_not_written_to(solids, out):
    rows = rows_of(solids / "metadata.jsonl")
    names = [row["file_name"] for row in rows]
    write_rows(solids / "metadata.jsonl", rows[1:])
    (solids / names[1]).unlink()
    (solids / names[2]).write_bytes(b"half")
    with (solids / "manifest.jsonl").open("a") as log:  # as a run does, before it writes the index
        log.write(json.dumps(manifest(solids)[names[3]] | {"status": "unscored"}) + "\n")
    before = contents(solids)
    report = export_batch(solids, out)
    assert sorted(names_in(out)) == sorted(names[4:])
    assert repr(report) == f"Exported 8 train samples to {out}. Left out: 1 deleted, 1 changed, 1 unscored."
    assert contents(solids) == before


def test_rejected_samples_stay_behind_and_scores_go_along(nano, tmp_path, out):
    def judge(images, prompts):
        return [0.9 if "cube" in prompt else 0.1 for prompt in prompts]

    render_batch(GRID, tmp_path / "judged", nano, judge=judge, min_score=0.5, attempts=1, progress=False)
    assert export_batch(tmp_path / "judged", out).left_out == {"rejected": 6}
    assert [(sample["json"]["shape"], sample["json"]["score"]) for sample in read_tars(out)] == [("cube", 0.9)] * 6


def test_an_index_that_a_kill_left_behind_is_brought_up_to_date(solids, nano, out):
    stale = (solids / "metadata.jsonl").read_bytes()
    old_log = (solids / "manifest.jsonl").read_bytes()
    render_batch(GRID | {"prompt_template": "one {colour} {shape}"}, solids, nano, progress=False)
    (solids / "metadata.jsonl").write_bytes(stale)
    (solids / "manifest.jsonl").write_bytes(old_log + (solids / "manifest.jsonl").read_bytes())
    export_batch(solids, out)
    assert [sample["txt"].split()[0] for sample in read_tars(out)] == ["one"] * 12


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.parent.name)
def test_a_released_folder_is_exported(folder, out):
    export_batch(folder, out)
    media = [path for path in folder.rglob("*") if path.suffix in (".png", ".mp4")]
    assert sorted(names_in(out)) == sorted(path.relative_to(folder).as_posix() for path in media)


@pytest.mark.parametrize("format", ["webdataset", "parquet", "lerobot"])
def test_an_export_is_repeatable_and_a_full_disk_or_ctrl_c_leaves_the_earlier_one(episodes, out, format, monkeypatch):
    export_batch(episodes, out, format)
    before = contents(out)
    with (
        files_capped(max(map(len, before.values())) - 1),
        pytest.raises(OSError, match=r"Cannot write .*out: File too"),
    ):
        export_batch(episodes, out, format, overwrite=True, progress=False)

    read = Sample.read
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sample, "read", lambda x: signal.raise_signal(signal.SIGINT) if "cut" in x.name else read(x))
        export_batch(episodes, out, format, seed=1, overwrite=True)
    assert contents(out) == before
    assert sorted(os.listdir(out.parent)) == ["episodes", "out"]  # noqa: PTH208
    export_batch(episodes, out, format, overwrite=True)
    assert contents(out) == before


def test_a_kill_leaves_no_data_set_and_the_next_export_clears_up(solids, tmp_path, out):
    (tmp_path / "killed.py").write_text(
        "import os, pathlib, omni_pipelines\n"
        "from omni_pipelines.apps.batch.export.samples import Sample\n"
        "read = Sample.read\n"
        "Sample.read = lambda x: os.kill(os.getpid(), 9) if any(pathlib.Path().rglob('*2.tar')) else read(x)\n"
        "omni_pipelines.export_batch('solids', 'out', shard_megabytes=0.001)"
    )
    with running("killed.py", folder=tmp_path) as process:
        assert status_of(process) == -9, process.said()
    assert not out.exists()
    export_batch(solids, out)
    assert len(names_in(out)) == 12
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed.py", "out", "solids"]


def test_no_file_of_the_user_is_replaced(solids, out, capsys):
    def error_of(*flags):
        assert main(["export", str(solids), *map(str, flags)]) == 1
        return capsys.readouterr().err

    out.mkdir()
    assert main(["export", str(solids), "-o", str(out), "--format", "parquet"]) == 0
    assert "allow it with --overwrite" in error_of("-o", out)
    assert main(["export", str(solids), "-o", str(out), "--overwrite"]) == 0
    assert not list(out.glob("*.parquet"))
    (out / "README.md").write_text("my card")
    assert "README.md is not as an export wrote it" in error_of("-o", out, "--overwrite")
    assert "is not as an export wrote it" in error_of("-o", solids.parent, "--overwrite")
    assert "--output should lie outside" in error_of("-o", solids / "set")
    assert "is a file" in error_of("-o", out / "README.md", "--overwrite")
    assert "--split should be the share" in error_of("-o", out, "--split", 90)
    assert "--split-by should name a column, and needs a --split" in error_of("-o", out, "--split-by", "shape")
    assert (out / "README.md").read_text() == "my card"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "../outside.png"}', "with a `file_name` inside it"),
        ("not json", "should be JSON"),
        ('{"file_name": "gone.png"}', "no such file"),
        ('{"file_name": "index.html"}', "An export takes .png"),
    ],
)
def test_a_faulty_row_is_named(solids, out, line, message):
    with (solids / "metadata.jsonl").open("a") as index:
        index.write(line)
    with pytest.raises((ValueError, OSError), match=message):
        export_batch(solids, out)


def test_a_file_that_differs_from_its_entry_or_a_folder_of_no_batch_is_refused(solids, tmp_path, out):
    path = solids / "cube/red-001.png"
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(ValueError, match=r"red-001\.png is not the file that the batch wrote"):
        export_batch(solids, out)
    with pytest.raises(FileNotFoundError, match="is not the folder of a batch"):
        export_batch(tmp_path / "nothing", out)
    assert [path.name for path in tmp_path.iterdir()] == ["solids"]


def test_actions_that_differ_from_their_entry_are_refused(episodes, out):
    path = episodes / "long.actions.json"
    path.write_text(path.read_text().replace("1", "2"))
    with pytest.raises(ValueError, match=r"long\.actions\.json is not the file that the batch wrote"):
        export_batch(episodes, out)
