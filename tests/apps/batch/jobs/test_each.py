import json
from pathlib import Path

import pytest
from PIL import Image

from omni_pipelines import JobFileError, load_jobs, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.batches import pixels, rows_of


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("clips/cats/1.mp4", "clips/dogs/1.mp4", "clips/dogs/a;b=c {stem}.MP4", "clips/dogs/._1.mp4"):
        write(name, name)
    write("clips/cats/1.txt", "\ufeffa cat {stem}\r\n")
    write("clips/dogs/1.mp4.TXT", "a dog")
    write("clips/dogs/a;b=c {stem}.json", json.dumps({"caption": "a puppy", "url": "x"}))
    write("clips/dogs/Thumbs.db", "")


def write(name, text=""):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return str(Path(name).resolve())


def test_each_file_is_a_job_with_the_caption_beside_it():
    jobs = load_jobs(each="clips/**/*")
    assert [job.labels for job in jobs] == [
        {"source_file": name} for name in ("cats/1.mp4", "dogs/1.mp4", "dogs/a;b=c {stem}.MP4")
    ]
    assert [job.arguments["prompt"] for job in jobs] == ["a cat {stem}", "a dog", "a puppy"]
    assert all(Path(job.arguments["video"]).match(f"clips/{job.labels['source_file']}") for job in jobs)
    assert load_jobs([job.as_row() for job in jobs]) == jobs
    assert [job.name for job in load_jobs(each="clips/dogs")] == [job.name for job in jobs[1:]]


def test_files_are_crossed_with_a_grid_and_fill_templates():
    row = {
        "prompt_template": "{caption} in {weather}",
        "name_template": "{folder}/{stem}-{weather}",
        "grid": {"weather": ["fog", "snow"]},
        "controls": "edge",
    }
    jobs = load_jobs(row, each="clips/*/1.mp4")
    assert [job.name for job in jobs] == ["cats/1-fog.mp4", "cats/1-snow.mp4", "dogs/1-fog.mp4", "dogs/1-snow.mp4"]
    assert [job.arguments["prompt"] for job in jobs[::3]] == ["a cat {stem} in fog", "a dog in snow"]
    assert {job.pipeline for job in jobs} == {"transfer"}
    assert jobs[3].labels["folder"] == "dogs"


def test_files_with_one_prompt_get_their_own_noise_and_keep_it_when_others_come():
    before = load_jobs({"prompt": "a pet"}, each="clips/dogs")
    write("clips/dogs/0.mp4", "new")
    after = load_jobs({"prompt": "a pet"}, each="clips/dogs")
    assert after[1:] == before
    assert len({job.arguments["seed"] for job in after}) == 3


def test_cells_and_flags_say_where_the_file_goes_and_name_its_companions(capsys):
    companions = [write(f"rgb/{stem}.mp4", stem) for stem in ("1", "a;b=c {stem}")]
    write("jobs/a.csv", "controls,video,guidance\nedge; depth={file},../rgb/{stem}.mp4,2")
    write("jobs/b.csv", "guidance\n2")
    jobs = load_jobs("jobs/a.csv", each="clips/dogs")
    assert [job.arguments["video"] for job in jobs] == companions
    assert jobs[1].arguments["controls"] == {"edge": None, "depth": str(Path("clips/dogs/a;b=c {stem}.MP4").resolve())}

    flags = [
        "--each",
        "clips/dogs",
        "--control",
        "edge",
        "--control",
        "depth={file}",
        "--video",
        "rgb/{stem}.mp4",
        "--dry-run",
    ]
    assert main(["batch", "jobs/b.csv", *flags]) == 0
    printed = load_jobs(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [job.arguments for job in printed] == [job.arguments for job in jobs]


def test_the_kind_of_a_file_chooses_its_column():
    write("in [1]/voice.wav")
    Image.new("RGB", (8, 8)).save("in [1]/still.webp")
    Image.new("RGB", (8, 8)).save("in [1]/moving.gif", append_images=[Image.new("RGB", (8, 8), "red")], save_all=True)
    jobs = load_jobs({"prompt": "a"}, each="in [1]/*")
    assert [min(job.arguments.keys() - {"prompt", "seed"}) for job in jobs] == ["video", "image", "audio"]
    (job,) = load_jobs(each="clips/cats/*.txt")
    assert (job.pipeline, job.arguments["prompt"]) == ("image", "a cat {stem}")
    (job,) = load_jobs(each="clips/cats/*.txt", prompt_template="{caption} at night")
    assert job.arguments["prompt"] == "a cat {stem} at night"


def test_a_json_file_that_holds_no_caption_is_not_taken_for_one():
    write("clips/birds/1.mp4", "birds")
    write("clips/birds/1.json", '{"width": 512}')
    with pytest.raises(JobFileError, match=r"1\.json has no caption"):
        load_jobs(each="clips/birds")
    (job,) = load_jobs({"prompt_file": "clips/birds/{stem}.json"}, each="clips/birds")
    assert job.arguments["prompt"] == '{"width": 512}'


def test_the_files_of_a_finished_batch_have_the_captions_in_its_index(pipe):
    rows = [{"name": name, "prompt": f"a {name}"} for name in ("cubes/red", "cubes/blue", "cone")]
    render_batch(load_jobs(rows, size="32x32", steps=1), "out", pipe, progress=False)
    index = Path("out/metadata.jsonl")
    index.write_text(index.read_text().replace("a cubes/red", "corrected") + "no JSON\n")
    write("out/cone.txt", "beside it")

    def prompts(each, **defaults):
        return [job.arguments["prompt"] for job in load_jobs(each=each, strength=0.5, **defaults)]

    assert prompts("out/**") == ["beside it", "a cubes/blue", "corrected"]
    assert prompts("out/cubes/r*", prompt_template="{caption} at night") == ["corrected at night"]
    write("out/unlisted.png")
    with pytest.raises(JobFileError, match=r"for unlisted\.png: It has no caption"):
        prompts("out")


def test_a_wildcard_does_not_lead_into_what_a_batch_has_rejected():
    for name in ("a.mp4", "manifest.jsonl", "rejected/attempt-1/a.mp4", "kept/a-1.mp4", "mine/kept/b.mp4"):
        write(f"earlier/{name}", name)

    def matched(each):
        return [job.labels["source_file"] for job in load_jobs({"prompt": "a"}, each=each)]

    assert matched("earlier/**") == ["a.mp4", "mine/kept/b.mp4"]
    assert matched("earlier/rejected/**") == ["attempt-1/a.mp4"]


@pytest.mark.parametrize(
    ("row", "each", "message"),
    [
        ({}, "clips/*.mp4", "no file matches 'clips/"),
        ({}, "bare", r"for a.mp4: It has no caption. Put a.txt .*\n.* for b.mp4: It has no caption"),
        ({"prompt": "a", "steps": 0}, "bare", r"\Ajob 1, for a.mp4: [^\n]*\Z"),
        ({"prompt": "a", "video": "bare/a.mp4"}, "bare", "`video` is given twice.* Write {file}"),
        ({"prompt_template": "{folder}", "folder": "x"}, "bare", "`folder` is given twice"),
        ({"prompt": "a", "name": "x"}, "bare", "is taken by job 1, for a.mp4. A `name_template`"),
        ({"prompt": "a"}, "other", "for a.xyz: It is no image"),
        ({"prompt": "a"}, ["bare/a.mp4"], "should be a folder or a glob"),
    ],
)
def test_faults(row, each, message):
    for name in ("bare/a.mp4", "bare/b.mp4", "other/a.xyz"):
        write(name, name)
    with pytest.raises(ValueError, match=message):
        load_jobs(row, each=each)


def test_a_job_cannot_be_crossed_again_and_files_have_a_limit(monkeypatch):
    with pytest.raises(JobFileError, match="`each` needs job files or rows"):
        load_jobs(load_jobs({"prompt": "a"}), each="clips/cats")
    monkeypatch.setenv("OMNI_MAX_JOBS", "2")
    with pytest.raises(ValueError, match="`each` has 3 jobs, and the limit is 2"):
        load_jobs(each="clips/**/*")


def test_a_batch_redraws_each_image_and_resumes(pipe, tmp_path):
    for colour in ("red", "blue"):
        write(f"photos/{colour}.txt", f"a {colour} wall")
        Image.new("RGB", (32, 32), colour).save(f"photos/{colour}.png")
    settings = {"strength": 0.5, "num_inference_steps": 2, "seed": 1}
    jobs = load_jobs(each="photos/*.png", name_template="{stem}", **settings)
    render_batch(jobs, "out", pipe, progress=False)
    (expected,) = pipe("a red wall", image="photos/red.png", **settings).images
    assert abs(pixels("out/red.png") - pixels(expected)).max() <= 1
    assert [row["source_file"] for row in rows_of(tmp_path / "out/metadata.jsonl")] == ["blue.png", "red.png"]
    assert render_batch(jobs, "out", pipe, progress=False).rendered == []
