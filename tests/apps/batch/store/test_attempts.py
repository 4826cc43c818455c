"""Curated batches: scores, retries and rejected samples."""

import shutil
from io import BytesIO
from itertools import count
from unittest import mock

import datasets
import numpy as np
import pytest
from PIL import Image

from omni_pipelines import ArgumentError, Cosmos3Pipeline, Judge, read_metadata, render_batch
from omni_pipelines.apps.batch.store.folder import Folder
from omni_pipelines.apps.batch.store.records import Records
from tests.helpers.batches import (
    SMALL,
    A,
    B,
    Scripted,
    contents,
    corner,
    files_in,
    indexed,
    manifest,
    pixels,
    rows_of,
    write_rows,
)

STRIDE = 2654435769  # Stored batches depend on it.
CUBES = {"prompt": "a cube", "name": "cube", "seed": 0, "count": 8, **SMALL}


@pytest.fixture
def curate(nano, out):
    def report(jobs, judge, **options):
        return render_batch(jobs, out, nano, judge=judge, **{"progress": False, "min_score": 0.5} | options)

    return report


@pytest.fixture
def renders(nano):
    forward_passes = []
    with nano.transformer.register_forward_pre_hook(lambda *_: forward_passes.append(1)):
        yield forward_passes


@pytest.fixture
def by_seed(nano):
    """For each of the cubes, what plain calls give for its first three seeds: the seed, the image and its score."""
    seeds = [job + attempt * STRIDE for job in range(8) for attempt in range(3)]
    images = nano(["a cube"] * 24, seed=seeds, width=32, height=32, num_inference_steps=1).images
    samples = list(zip(seeds, images, corner(images, None), strict=True))
    return {f"cube-{job + 1}.png": samples[3 * job : 3 * job + 3] for job in range(8)}


@pytest.fixture
def threshold(by_seed):
    """It fails the job whose best attempt is the lowest, and no other."""
    lowest, second, *_ = sorted(max(score for *_, score in samples) for samples in by_seed.values())
    return (lowest + second) / 2


def test_each_job_keeps_its_first_seed_that_passes(curate, out, by_seed, threshold):
    results = []
    report = curate(CUBES, corner, min_score=threshold, attempts=3, batch_size=3, progress=results.append)

    expected, scores = {}, {}
    for name, samples in by_seed.items():
        for attempt, (seed, image, score) in enumerate(samples, 1):
            expected[name if score >= threshold else f"rejected/attempt-{attempt}/{name}"] = seed, image
            if score >= threshold:
                scores[name] = pytest.approx(score, abs=1e-3)
                break
    assert len(scores) == 7 and len(expected) > 10, "Some jobs should pass only when they are retried."
    assert files_in(out) == sorted(expected)
    for name, (seed, image) in expected.items():
        assert abs(pixels(out / name) - pixels(image)).max() <= 1
        assert read_metadata(out / name)["settings"]["seed"] == seed
    assert indexed(out) == report.scores == scores
    assert [row["seed"] for row in rows_of(out / "metadata.jsonl")] == [expected[name][0] for name in scores]

    ((name, samples),) = ((name, samples) for name, samples in by_seed.items() if name not in scores)
    assert report.rejected == [out / f"rejected/attempt-{np.argmax([score for *_, score in samples]) + 1}/{name}"]
    assert [result.done for result in results] == list(range(1, 9))
    assert {result.job.name: result.score for result in results if not result.is_rejected} == scores
    data = datasets.load_dataset("imagefolder", data_files=f"{out}/**", split="train", cache_dir=out.parent / "cache")
    assert list(data["score"]) == list(scores.values())


def test_shards_keep_the_same_seeds(curate, nano, out, tmp_path, threshold):
    options = {"min_score": threshold, "attempts": 3}
    render_batch(CUBES, tmp_path / "whole", nano, judge=corner, **options)
    for shard in ("2/2", "1/2"):
        curate(CUBES, corner, shard=shard, **options)
    assert files_in(out) == files_in(tmp_path / "whole")
    assert all(abs(pixels(out / name) - pixels(tmp_path / "whole" / name)).max() <= 1 for name in files_in(out))
    assert indexed(out) == pytest.approx(indexed(tmp_path / "whole"), abs=1e-3)


class Killed(BaseException):
    pass


def test_a_run_that_is_killed_after_any_entry_resumes_to_the_same_files(nano, tmp_path):
    """An entry is written before its files move, so this also stops between the two. Nothing is tidied up."""
    jobs = [A, B | {"seed": 1}]
    render_batch(jobs, tmp_path / "all", nano, judge=corner, min_score=2, attempts=2)
    worst, *_ = sorted(max(sample["score"] for sample in e["rejected"]) for e in manifest(tmp_path / "all").values())
    options = {"judge": corner, "min_score": worst + 1e-3, "attempts": 2, "batch_size": 1, "progress": False}
    render_batch(jobs, tmp_path / "whole", nano, **options)
    append = Records.append

    for last in count(1):
        folder, appended = tmp_path / str(last), count(1)

        def append_and_die(*arguments, last=last, appended=appended):
            append(*arguments)
            if next(appended) == last:
                raise Killed

        try:
            with mock.patch.multiple(Records, append=append_and_die, publish=mock.DEFAULT):
                render_batch(jobs, folder, nano, **options)
            break
        except Killed:
            render_batch(jobs, folder, nano, **options)
        assert contents(folder) == contents(tmp_path / "whole"), last
        assert indexed(folder) == indexed(tmp_path / "whole"), last
    assert last > 7


def test_another_threshold_moves_files_without_scoring_or_rendering(curate, out, renders):
    curate([A, B], Scripted(0.6, 0.2, 0.4), attempts=2)
    before, _ = contents(out), renders.clear()
    assert indexed(out) == {"a.png": 0.6}

    report = curate([A, B], Scripted(), min_score=0.3, attempts=2)
    assert indexed(out) == {"a.png": 0.6, "b.png": 0.4} and len(report.skipped) == 2
    assert (out / "b.png").read_bytes() == before["rejected/attempt-2/b.png"]
    assert len(curate([A, B], Scripted(), min_score=0.7).rejected) == 2
    assert indexed(out) == {}
    curate([A, B], Scripted(), attempts=2)
    assert contents(out) == before and indexed(out) == {"a.png": 0.6} and not renders


def test_a_file_that_comes_back_is_listed_again_after_a_kill(curate, out):
    curate([A, B], Scripted(0.6, 0.9))
    with mock.patch.object(Records, "_compact"):
        curate([A, B], Scripted(), min_score=0.7)
    with mock.patch.object(Folder, "move", side_effect=Killed), pytest.raises(Killed):
        curate([A, B], Scripted())
    curate([A, B], Scripted())
    assert indexed(out) == {"a.png": 0.6, "b.png": 0.9} and files_in(out) == ["a.png", "b.png"]


def test_another_judge_scores_every_attempt_again_without_the_model(folder_of, out):
    options = {"model": folder_of("nano"), "min_score": 0.5, "attempts": 2, "batch_size": 1}
    render_batch(A, out, judge=Scripted(0.1, 0.9), **options)
    before = contents(out)
    with mock.patch.object(Cosmos3Pipeline, "from_pretrained", side_effect=AssertionError):
        render_batch(A, out, judge=Scripted(0.2, 0.8, identity="second"), **options)
    assert contents(out) == {"a.png": before["rejected/attempt-1/a.png"], "rejected/attempt-2/a.png": before["a.png"]}
    assert indexed(out) == {"a.png": 0.8}


def test_a_finished_batch_is_curated_later_and_more_attempts_go_on_from_it(run, curate, out, renders):
    job = {"prompt": "a cube", "name": "a", **SMALL}  # with a seed from its prompt
    run(job)
    seed, _ = manifest(out)["a.png"]["seed"], renders.clear()
    assert curate(job, Scripted(0.1)).rejected and not renders
    assert curate(job, Scripted(0.2, 0.9), attempts=4).rendered
    assert manifest(out)["a.png"]["seed"] == seed + 2 * STRIDE
    assert curate(job, Scripted(), attempts=4).skipped


def test_a_changed_label_is_scored_again(curate, out):
    def is_blue(images, prompts, labels):
        return [own["colour"] == "blue" for own in labels]

    assert curate(A, is_blue).rejected
    assert curate(A | {"colour": "blue"}, is_blue).skipped == [out / "a.png"]


def test_a_changed_job_starts_again_from_its_own_seed_and_loses_no_attempt(curate, out):
    curate(A, Scripted(0.1, 0.2), attempts=2)
    before = contents(out)
    curate(A | {"prompt": "a cone"}, Scripted(0.1, 0.9), attempts=2)
    assert manifest(out)["a.png"]["seed"] == STRIDE
    assert set(before.values()) < set(contents(out).values())


def test_deleting_the_rejected_folder_renders_only_what_is_wanted_again(curate, out):
    curate([A, B], Scripted(0.1, 0.3, 0.9, 0.2), attempts=2)
    before = contents(out)
    shutil.rmtree(out / "rejected")
    assert not curate([A, B], Scripted(), attempts=2).rendered
    assert curate([A, B], Scripted(0.3), min_score=0.25, attempts=2).rendered == [out / "b.png"]
    assert abs(pixels(out / "b.png") - pixels(Image.open(BytesIO(before["rejected/attempt-1/b.png"])))).max() <= 1


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: float("nan"), lambda: None])
def test_a_judge_that_fails_is_an_error_and_the_render_is_kept(curate, out, renders, fault):
    def judge(images, prompts):
        return [fault() if prompt == "cube b" else 1 for prompt in prompts]

    report = curate([A, B], judge, attempts=2)
    assert list(report.failed) == ["b.png"] and "The judge failed" in report.failed["b.png"]
    assert indexed(out) == {"a.png": 1} and "score" not in manifest(out)["b.png"]
    renders.clear()
    curate([A, B], Scripted(0.7, 0.8))
    assert indexed(out) == {"a.png": 0.7, "b.png": 0.8} and not renders and "error" not in manifest(out)["b.png"]
    assert curate([A, B], judge).failed
    assert indexed(out) == {"a.png": 1, "b.png": 0.8}


def test_without_the_judge_its_verdicts_stand(run, curate, out):
    curate([A, B], Scripted(0.9, 0.1))
    with pytest.warns(UserWarning, match="this run has none"):
        assert run([A, B, A | {"name": "c", "seed": 5}]) == "c"
    assert indexed(out) == {"a.png": 0.9, "c.png": None}


def test_a_video_is_judged_as_it_was_written_and_moves_with_its_actions(curate, out, tmp_path):
    seen = []

    def judge(videos, prompts, fps):
        seen.append((len(videos[0]), videos[0][0].mode, fps))
        return [0]

    Image.new("RGB", (32, 32), "red").save(tmp_path / "first.png")
    job = {"name": "a", "prompt": "push", "image": tmp_path / "first.png", "domain": "umi", "chunk_size": 4, "fps": 8}
    judge.identity = "first"
    assert not curate(job | {"steps": 1}, judge).failed
    assert seen == [(5, "RGB", [8])]
    assert sorted(path.name for path in (out / "rejected/attempt-1").iterdir()) == ["a.actions.json", "a.mp4"]
    assert curate(job | {"steps": 1}, judge, min_score=0).skipped
    assert sorted(path.name for path in out.rglob("a.*") if path.parent == out) == ["a.actions.json", "a.mp4"]


def test_an_llm_judges_by_name_as_it_does_when_called(seeing_folder, out):
    folder, ask = seeing_folder("nano"), "Is it {colour}?"
    for judge, name in ((seeing_folder("qwen3-vl"),) * 2, ("reasoner", Cosmos3Pipeline.from_pretrained(folder))):
        report = render_batch([A, B], out, folder, judge=judge, ask=ask)
        expected = Judge.from_pretrained(name, ask=ask)([out / "a.png", out / "b.png"], "", labels={"colour": "red"})
        assert list(report.scores.values()) == pytest.approx(expected, abs=1e-5)
        with pytest.raises(ArgumentError, match="no such label"):
            render_batch([A, B], out, folder, judge=judge, ask="Is it {size}?")


def test_a_label_named_score_gives_way_and_corrections_stay(run, curate, out):
    jobs = [A | {"label:score": "high"}, B | {"label:score": "low"}]
    run(jobs)
    first, second = rows_of(out / "metadata.jsonl")
    assert first["score"] == "high"
    write_rows(out / "metadata.jsonl", [first | {"prompt": "corrected"}, second])
    for judge in (Scripted(0.6, 0.7), Scripted(0.8, 0.9, identity="second")):
        scores = list(judge.scores)
        curate(jobs, judge)
        rows = [(row["prompt"], row["score"], row["score_label"]) for row in rows_of(out / "metadata.jsonl")]
        assert rows == [("corrected", scores[0], "high"), ("cube b", scores[1], "low")]


def test_the_report_gives_the_yield_of_each_label(curate):
    jobs = [A, B, A | {"name": "c", "colour": "blue"}]
    report = curate(jobs, Scripted(0.9, 0.1, 0.1, 0.1, 0.9), attempts=2)
    assert report.yields == {"colour": {"red": (1, 2, 3), "blue": (1, 1, 2)}}
    assert [line.split() for line in repr(report).splitlines()[2:]] == [
        ["colour=red", "1", "of", "2", "3"],
        ["colour=blue", "1", "of", "1", "2"],
    ]


def test_rejected_jobs_outlive_other_job_files_until_they_are_pruned(curate, out):
    curate(A, Scripted(0.1))
    curate(B, Scripted(0.9))
    assert curate(A, Scripted()).rejected
    assert curate(B, Scripted(), prune=True).pruned == [out / "rejected/attempt-1/a.png"]
    assert list(manifest(out)) == ["b.png"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_score": 0.5}, "needs a `judge`"),
        ({"judge": corner, "attempts": 2}, "`min_score`"),
        ({"judge": corner, "min_score": float("nan")}, "finite"),
        ({"judge": corner, "min_score": 0, "attempts": 0}, "at least 1"),
        ({"judge": corner, "min_score": 0, "attempts": 10**6}, "limit"),
        ({"judge": corner, "ask": "physics"}, "given by name"),
        ({"judge": "os.path:join", "judge_device": "cpu"}, "takes no `judge_device`"),
        ({"judge": 3}, "should be a function"),
        ({"judge": "motion"}, "source"),
    ],
)
def test_wrong_options_are_refused_before_anything_is_rendered(run, out, options, message):
    with pytest.raises(ArgumentError, match=message):
        run(A, **options)
    assert not files_in(out)


def test_a_mistyped_threshold_is_undone_by_a_lower_one(run, out):
    run(A, judge=Scripted(0.6, 0.9), min_score=0.8, attempts=2)
    kept = contents(out)
    run(A, judge=Scripted(), min_score=8)
    run(A, judge=Scripted(), min_score=0.5)
    assert contents(out) == kept
