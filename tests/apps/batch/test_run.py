import json
import time

import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import save_file

from omni_pipelines import SeaCacheConfig, load_jobs, read_metadata, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.adapters import random_adapter
from tests.helpers.batches import assert_same_images, manifest, pixels
from tests.helpers.caps import files_capped
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.processes import omni

SMALL = {"width": 32, "height": 32, "steps": 3}
JOBS = [{"name": f"n{n}", "prompt": "a red cube" + " and more" * n, "seed": n, **SMALL} for n in range(6)]


def batch_sizes(pipe, fail_above=None):
    sizes = []

    def note(model, arguments):
        sizes.append(len(arguments[0][0].segments[0].latents))
        if fail_above is not None and sizes[-1] > fail_above:
            torch.empty(2**60, dtype=torch.uint8)

    pipe.transformer.register_forward_pre_hook(note)
    return sizes


def test_compatible_jobs_share_a_call_and_equal_their_solo_runs(pipe, tmp_path):
    jobs, sizes = load_jobs([*JOBS[:3], JOBS[3] | {"width": 48}, *JOBS[4:]]), batch_sizes(pipe)
    report = render_batch(jobs, tmp_path, pipe, batch_size=4)
    assert sorted(sizes[::3]) == [1, 1, 4] and not report.failed
    for job, path in zip(jobs, report.rendered, strict=True):
        assert abs(pixels(path) - pixels(pipe(**job.arguments).images[0])).max() <= 1
        entry = manifest(tmp_path)[job.name]
        assert entry["status"] == "done" and entry["seed"] == job.arguments["seed"]
        assert entry["settings"] == read_metadata(path)["settings"]


def test_a_rerun_does_only_what_is_missing_or_changed(pipe, tmp_path):
    def rendered(jobs, **options):
        return [path.stem for path in render_batch(jobs, tmp_path, pipe, **options).rendered]

    rendered(JOBS)
    assert rendered(JOBS[::-1]) == []
    (tmp_path / "n0.png").unlink()
    (tmp_path / "n1.png").write_bytes(b"")
    with (tmp_path / "manifest.jsonl").open("a") as file:
        file.write('{"omni_batch": 1, "file": "n')
    assert rendered([*JOBS[:2], JOBS[2] | {"seed": 9}, JOBS[3]]) == ["n0", "n1", "n2"]
    assert rendered(JOBS[4:]) == []
    assert rendered(JOBS[4:], step_cache=SeaCacheConfig()) == rendered(JOBS[4:], overwrite=True) == ["n4", "n5"]


def test_every_mode_and_a_bad_job_among_good_ones(folder_of, tmp_path, capsys):
    Image.new("RGB", (32, 32), "red").save(tmp_path / "first.png")
    (tmp_path / "broken.png").write_text("no image")
    write_clip(tmp_path / "clip.mp4", smooth_frames(5, 32, 32))
    (tmp_path / "jobs.csv").write_text(
        "name,prompt,image,frames,sound,controls,domain,chunk_size,width,height,num_video_frames_per_chunk\n"
        "still.jpg,a,,,,,,,32,32\ngood,b,first.png,5,yes,,,,32,32\nbad,c,broken.png,5,yes,,,,32,32\n"
        "guided.gif,d,,,,depth=clip.mp4,,,32,32,5\nplan,e,first.png,,,,umi,4\nodd,f,,,,,,,30,32\n"
    )
    out = tmp_path / "out"
    command = ["batch", str(tmp_path / "jobs.csv"), "-o", str(out), "-m", str(folder_of("nano")), "--steps", "2"]
    assert main([*command, "--batch-size", "2"]) == 1
    assert "jobs.csv, line 4: `image`" in capsys.readouterr().err
    assert [entry["status"] for entry in manifest(out).values()] == ["done", "done", "failed", "done", "done", "failed"]
    assert len(json.loads((out / "plan.actions.json").read_text())) == 4
    assert read_metadata(out / "good.mp4")["settings"]["image"] == "first.png"

    Image.new("RGB", (32, 32), "blue").save(tmp_path / "first.png")  # an input counts by its content
    Image.new("RGB", (32, 32)).save(tmp_path / "broken.png")
    main(command)
    assert "3 rendered, 2 already done, 1 failed" in capsys.readouterr().out


def test_the_batch_is_halved_when_memory_runs_out_and_stays_so(pipe, tmp_path):
    jobs = load_jobs(JOBS, count=4)
    render_batch(jobs, tmp_path / "whole", pipe, batch_size=8)
    sizes = batch_sizes(pipe, fail_above=2)
    assert not render_batch(jobs, tmp_path / "halved", pipe, batch_size=8).failed
    assert [size for size in sizes if size > 2] == [8, 4]
    assert_same_images(tmp_path / "halved", tmp_path / "whole")


def test_running_out_of_memory_counts_for_the_size_whatever_the_other_settings(pipe, tmp_path):
    jobs = [{"prompt": "a", "count": 4, **SMALL, **other} for other in ({}, {"guidance": 2}, {"width": 16})]
    sizes = batch_sizes(pipe, fail_above=2)
    assert not render_batch(jobs, tmp_path, pipe).failed
    assert sizes == [4, *[2] * 12, 4, *[2] * 6]  # three steps for each call that fits


def test_a_killed_run_resumes_to_the_same_files(folder_of, tmp_path):
    (tmp_path / "jobs.txt").write_text("".join(f"cube number {n}\n" for n in range(40)))
    flags = [str(tmp_path / "jobs.txt"), "-m", str(folder_of("nano")), "--width", "32", "--height", "32"]
    flags += ["--steps", "20", "--batch-size", "3", "-o"]
    killed = tmp_path / "killed"
    with omni("batch", *flags, killed) as process:  # which ends with kill -9
        while len(list(killed.glob("*.png"))) < 5 and process.is_alive():
            time.sleep(0.002)
    early = {path: path.stat().st_mtime_ns for path in killed.glob("*.png")}
    assert 5 <= len(early) < 40
    assert main(["batch", *flags, str(killed)]) == main(["batch", *flags, str(tmp_path / "whole")]) == 0
    assert_same_images(killed, tmp_path / "whole")
    assert all(path.stat().st_mtime_ns == written for path, written in early.items())
    assert not list(killed.glob(".*partial*"))


def test_a_write_that_fails_stops_the_run_and_loses_nothing(pipe, tmp_path):
    """A cap on file size stands in for a full disk: the manifest's appended line is cut short, as it would be."""
    jobs = load_jobs(JOBS, count=5)
    with files_capped(20_000), pytest.raises(OSError, match="run the same batch again"):
        render_batch(jobs, tmp_path / "full", pipe, progress=False)
    assert 0 < len(render_batch(jobs, tmp_path / "full", pipe).skipped) < len(jobs)
    render_batch(jobs, tmp_path / "whole", pipe)
    assert_same_images(tmp_path / "full", tmp_path / "whole")


@pytest.mark.parametrize("name", ["n0.png", "index.html", "manifest.jsonl"])
def test_other_peoples_files_are_left_alone(pipe, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises((FileExistsError, ValueError), match=name):
        render_batch(JOBS, tmp_path, pipe)
    assert (tmp_path / name).read_text() == "mine"


def test_a_second_run_on_the_folder_is_refused(pipe, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(OSError, match="Another run"):
        render_batch(JOBS, tmp_path, pipe)
    assert not list(tmp_path.glob("*.jsonl"))


def test_a_mistyped_rerun_and_an_edited_file_lose_nothing(folder_of, tmp_path):
    model = folder_of("nano")
    render_batch(JOBS, tmp_path, model)
    with pytest.raises(FileExistsError, match="was made by"):
        render_batch(JOBS, tmp_path, "mini")
    with pytest.raises(TypeError):
        render_batch([job | {"steps": 9} for job in JOBS], tmp_path, model, no_such_option=1)
    (tmp_path / "n1.png").write_text("my edit")
    assert render_batch(JOBS, tmp_path, model).rendered == [tmp_path / "n1.png"]
    assert (tmp_path / "kept/n1-1.png").read_text() == "my edit"


def test_an_input_that_changes_during_the_run_fails_its_job(pipe, tmp_path):
    first = tmp_path / "first.png"
    Image.new("RGB", (32, 32), "red").save(first)
    job = {"name": "clip", "prompt": "a", "image": first, "frames": 5, **SMALL}
    with pipe.transformer.register_forward_pre_hook(lambda *_: Image.new("RGB", (32, 32), "blue").save(first)):
        report = render_batch(job, tmp_path / "out", pipe)
    assert "first.png changed while the batch ran" in report.failed["clip.mp4"]
    assert not (tmp_path / "out/clip.mp4").exists()
    assert str(tmp_path) not in (tmp_path / "out/index.html").read_text()
    assert render_batch(job, tmp_path / "out", pipe).rendered


def test_repeats_keep_their_files_when_one_is_removed_and_a_twin_is_pointed_out(pipe, tmp_path):
    rows = [{"name": name, "prompt": "a cube", **SMALL} for name in "abcd"]
    render_batch(rows[:3], tmp_path, pipe)
    assert render_batch(rows[1:3], tmp_path, pipe).rendered == []
    with pytest.warns(UserWarning, match="d.png has the prompt, settings and default seed of a.png"):
        render_batch(rows[3], tmp_path, pipe)
    next_seed = rows[0] | {"seed": manifest(tmp_path)["a.png"]["seed"] + 1}
    assert render_batch(next_seed, tmp_path, pipe).rendered == [tmp_path / "a.png"]


def test_an_adapter_counts_by_its_content(folder_of, pipe, tmp_path):
    def rendered(seed):
        save_file(random_adapter(seed), tmp_path / "style.safetensors")
        options = {"lora": {tmp_path / "style.safetensors": 1.0}}
        return len(render_batch(JOBS[0], tmp_path / "named", folder_of("nano"), **options).rendered)

    assert [rendered(0), rendered(0), rendered(1)] == [1, 0, 1]
    render_batch(JOBS[0], tmp_path / "loaded", pipe)
    pipe.load_lora_weights(random_adapter(0))
    assert render_batch(JOBS[0], tmp_path / "loaded", pipe).rendered


def test_the_users_own_files_survive_a_changed_job(pipe, tmp_path):
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial/notes.txt").write_text("mine")
    (path,) = render_batch(JOBS[0], tmp_path, pipe).rendered
    same_size = bytes(path.stat().st_size)
    path.write_bytes(same_size)
    render_batch(JOBS[0] | {"seed": 9}, tmp_path, pipe)
    assert (tmp_path / "kept/n0-1.png").read_bytes() == same_size
    assert (tmp_path / ".partial/notes.txt").read_text() == "mine"
