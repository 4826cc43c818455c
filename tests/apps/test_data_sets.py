"""A batch as a data set: templates, grids, class folders, shards, pruning and the contact sheet."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import datasets
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from omni_pipelines import Cosmos3VideoPipeline, JobFileError, load_jobs, read_metadata, render_batch
from omni_pipelines.apps.batch.store.keys import JobKeys, Origin
from omni_pipelines.apps.cli import main
from tests.apps.test_batch import manifest, pixels
from tests.helpers.browser import chromium
from tests.helpers.media import read_clip

pytestmark = pytest.mark.filterwarnings("ignore:.*(kept as labels|negative_prompt.json)")
SMALL = {"width": 32, "height": 32, "steps": 1}
GRID = {
    "prompt_template": "a {colour} {shape}",
    "name_template": "{shape}/{colour}-{seed:03}",
    "grid": {"shape": ["cube", "cone"], "colour": ["red", "blue", "green"], "seed": [1, 2]},
    **SMALL,
}


@pytest.fixture
def nano(ours):
    return ours("nano")


def opened(kind, folder):
    cache = folder.with_name(f"{folder.name}-cache")
    return datasets.load_dataset(kind, data_files=f"{folder}/**", split="train", cache_dir=str(cache))


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.png"))


def test_a_grid_is_multiplied_out_into_its_templates():
    jobs = load_jobs(GRID)
    assert [job.name for job in jobs[:3]] == ["cube/red-001.png", "cube/red-002.png", "cube/blue-001.png"]
    assert len(jobs) == 12 and jobs[-1].labels == {"shape": "cone", "colour": "green"}
    assert jobs[-1].arguments["prompt"] == "a green cone"
    assert load_jobs([job.as_row() for job in jobs]) == jobs


def test_braces_are_text_unless_a_template_is_asked_for():
    row = {"colour": 'dark "red"', "prompt": '{"subject": "a {colour} cube"}', "name": "{colour}"}
    (plain,) = load_jobs(row)
    assert (plain.arguments["prompt"], plain.name) == (row["prompt"], "{colour}.png")
    (filled,) = load_jobs({"colour": row["colour"], "prompt_template": row["prompt"]})
    assert json.loads(filled.arguments["prompt"]) == {"subject": 'a dark "red" cube'}


def test_template_flags_over_a_table_without_a_prompt(tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Shape,Camera angle,number\ncube,../up,7\n")
    templates = ["--prompt-template", "a {shape} from {camera angle}", "--name-template", "{Camera angle}/{number:03}"]
    assert main(["batch", str(tmp_path / "rows.csv"), "--dry-run", *templates]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["prompt"], row["name"], row["Shape"]) == ("a cube from ../up", "__up/007.png", "cube")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt_template": "a {colur}", "colour": "red"}, r"uses \{colur\}.*It has colour"),
        ({"prompt_template": "a cube", "prompt": "a cone"}, "not both"),
        ({"prompt": "a", "seed": 1, "grid": {"seed": [1]}}, "given twice"),
        ({"prompt": "a", "grid": {"seed": 3}}, "a list of values"),
        ({"prompt": "a", "grid": {"x": range(2000), "y": range(2000)}}, "OMNI_MAX_JOBS"),
        ({"prompt": "a", "name": "x", "grid": {"seed": [1, 2]}}, "`name_template`"),
        ({"prompt": "a", "name": "index.html/x"}, "taken for a file"),
    ],
)
def test_faults_of_templates_and_grids(row, message):
    with pytest.raises(JobFileError, match=message):
        load_jobs(row)


def test_a_data_frame_and_a_generator():
    frame = pd.DataFrame({"prompt": ["a", "b"], "seed": [2**60 + 1, 2], "steps": [3, None], "class": ["x", None]})
    rows = [{"prompt": "a", "seed": 2**60 + 1, "steps": 3, "class": "x"}, {"prompt": "b", "seed": 2}]
    assert load_jobs(frame) == load_jobs(frame.convert_dtypes()) == load_jobs(iter(rows))


def test_datasets_opens_pictures_with_their_labels_which_can_change_without_a_render(nano, tmp_path):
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


def test_datasets_opens_clips(nano, tmp_path):
    render_batch({"prompt": "a", "frames": 5, "grid": {"motion": ["left", "right"]}, **SMALL}, tmp_path / "out", nano)
    rows = opened("videofolder", tmp_path / "out").cast_column("video", datasets.Video(decode=False))
    assert [(row["motion"], len(read_clip(row["video"]["path"]))) for row in rows] == [("left", 5), ("right", 5)]


def test_the_users_own_metadata_file_is_left_alone(nano, tmp_path):
    mine = '{"file_name": "a.png", "prompt": "a", "seed": 1, "rating": 5}\n'
    (tmp_path / "metadata.jsonl").write_text(mine)
    with pytest.warns(UserWarning, match="No batch wrote"):
        assert render_batch({"prompt": "a", **SMALL}, tmp_path, nano).rendered
    assert (tmp_path / "metadata.jsonl").read_text() == mine


@pytest.mark.parametrize("how", ["one folder at once", "merged"])
def test_shards_make_what_a_whole_run_makes(nano, tmp_path, how):
    jobs, out = [GRID, {"prompt": "a cube", "count": 4, **SMALL}], tmp_path / "out"
    render_batch(jobs, tmp_path / "whole", nano)
    all_running = Barrier(3)

    def run(number):
        def meet(result):
            if result.done == 1:
                all_running.wait(60)

        folder = tmp_path / str(number) if how == "merged" else out
        return len(render_batch(jobs, folder, nano, shard=f"{number}/3", batch_size=2, progress=meet).rendered)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, (1, 2, 3))) == [6, 5, 5]
    if how == "merged":
        for number in "123":
            shutil.copytree(tmp_path / number, out, dirs_exist_ok=True)
        assert not render_batch(jobs, out, nano).rendered
        assert not list(out.glob("manifest.shard*"))
    assert files_in(out) == files_in(tmp_path / "whole") == sorted(manifest(out))
    assert all(abs(pixels(out / name) - pixels(tmp_path / "whole" / name)).max() <= 1 for name in files_in(out))
    assert (out / "metadata.jsonl").read_text() == (tmp_path / "whole/metadata.jsonl").read_text()


@pytest.mark.parametrize("rival", [None, "1/2", "2/3"])
def test_only_the_other_shards_of_its_split_may_run_beside_a_shard(nano, tmp_path, rival):
    def start_rival(_):
        with pytest.raises(OSError, match="Another run"):
            render_batch(GRID, tmp_path, nano, shard=rival)

    assert render_batch(GRID, tmp_path, nano, shard=(1, 2), progress=start_rival).rendered
    for wrong in ("0/3", "4/3", "2"):
        with pytest.raises(ValueError, match="from 1 to N"):
            render_batch(GRID, tmp_path, nano, shard=wrong)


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


def test_a_file_that_got_an_underscore_for_its_slash_stays_done(tmp_path):
    (job,) = load_jobs({"prompt": "a", "name": "cats/a"})
    key = JobKeys(Origin({"model": "mini", "cache": None, "metadata": True}, {})).of(job)
    entry = {"omni_batch": 1, "file": "cats_a.png", "status": "done", "key": key, "bytes": {"cats_a.png": 3}}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(entry | {"settings": job.arguments}))
    (tmp_path / "cats_a.png").write_text("png")
    assert render_batch(job, tmp_path, prune=True).skipped == [tmp_path / "cats_a.png"]


def test_progress_is_called_after_each_job_and_the_sheet_keeps_up(nano, tmp_path, monkeypatch):
    monkeypatch.setattr("omni_pipelines.apps.batch.store.manifest._PUBLISHING_SHARE", 1)
    seen = []

    def note(result):
        is_on_sheet = f'src="{result.job.name}"' in (tmp_path / "index.html").read_text()
        seen.append(
            (result.done, result.total, [path.exists() for path in result.files], is_on_sheet, bool(result.error))
        )

    jobs = [{"prompt": "a", **SMALL}, {"prompt": "b", **SMALL, "width": 30}, {"prompt": "c", **SMALL}]
    render_batch(jobs, tmp_path, nano, batch_size=1, progress=note)
    assert [done for done, *_ in seen] == [1, 2, 3]
    assert sorted(row[1:] for row in seen) == [(3, [], False, True), (3, [True], True, False), (3, [True], True, False)]


def test_the_sheet_in_a_browser(nano, tmp_path):
    long = {"prompt": "<b>word</b> " * 200 + "the end", **SMALL}
    render_batch([GRID, long, {"prompt": "a video", "frames": 5, **SMALL}], tmp_path, nano)
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "index.html").as_uri())
        expect(page.get_by_role("heading")).to_have_text("14 done")
        page.wait_for_function("document.querySelector('img').naturalWidth === 32")
        page.get_by_label("Filter").fill("shape=cone RED")
        expect(page.locator("figure")).to_have_count(2)
        page.reload()
        expect(page.locator("figure")).to_have_count(2)
        page.get_by_label("Filter").fill('"the end"')
        expect(page.locator("figure")).to_contain_text(long["prompt"])
        page.get_by_label("Filter").fill("clip")
        page.wait_for_function("document.querySelector('video').videoWidth === 32")


def test_saving_to_a_file_object(ours, tmp_path):
    small = {"width": 32, "height": 32, "num_inference_steps": 1}
    picture, clip = ours("nano")("a", **small), ours("nano", Cosmos3VideoPipeline)("a", num_frames=5, **small)
    for result, kind in ((picture, "PNG"), (picture, "jpeg"), (clip, "mp4"), (clip, ".gif")):
        (path,) = result.save(tmp_path / f"a.{kind.lstrip('.')}")
        buffer = io.BytesIO()
        assert result.save(buffer, format=kind) == []
        assert buffer.getvalue() == path.read_bytes()
    with (tmp_path / "b.webp").open("wb") as file:
        picture.save(file)
    assert Image.open(tmp_path / "b.webp").format == "WEBP"
    with pytest.raises(ValueError, match="needs a `format`"):
        picture.save(io.BytesIO())
    with pytest.raises(ValueError, match="takes one sample"):
        ours("nano")(["a", "b"], **small).save(io.BytesIO(), format="png")
