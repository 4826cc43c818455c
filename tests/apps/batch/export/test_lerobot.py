"""LeRobot is no dependency, so this follows its reader's steps with the libraries that it uses."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from omni_pipelines import Cosmos3WorldPipeline, export_batch, render_batch
from omni_pipelines.apps.batch.export import lerobot
from tests.helpers.batches import rows_of, write_rows
from tests.helpers.media import read_clip, smooth_frames, write_clip

CAMERA = "observation.images.main"
LENGTHS = {"given.mp4": 8, "cut.mp4": 4, "a/plan.v1.mp4": 4, "long.mp4": 12}


def table(root, folder):
    files = sorted(map(str, root.glob(f"{folder}/*/*.parquet")))
    return datasets.Dataset.from_parquet(files, cache_dir=str(root.with_name("cache")))


def test_each_row_has_its_frame_action_and_task_across_files_and_chunks(episodes, out, monkeypatch):
    monkeypatch.setattr(lerobot, "_FILES_IN_A_CHUNK", 2)
    monkeypatch.setattr(lerobot, "_EPISODES_IN_A_FILE", 3)
    export_batch(episodes, out, "lerobot", shard_megabytes=0.0005)
    info = json.loads((out / "meta/info.json").read_text())
    frames, tasks = table(out, "data"), pd.read_parquet(out / "meta/tasks.parquet")
    assert [info[key] for key in ("fps", "robot_type", "total_episodes", "total_frames")] == [10, "umi", 4, 28]
    assert (info["features"][CAMERA]["shape"], info["features"]["action"]["shape"]) == ([32, 48, 3], [10])
    assert {*frames.features, CAMERA} == info["features"].keys()
    assert frames["index"] == list(range(28))

    shown = []
    for episode, row in zip(table(out, "meta/episodes"), rows_of(out / "meta/samples.jsonl"), strict=True):

        def path_of(template, prefix, episode=episode):
            place = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
            return out / template.format(video_key=CAMERA, **place)

        source, length = episodes / row["file_name"], LENGTHS[row["file_name"]]
        own = frames[episode["dataset_from_index"] : episode["dataset_to_index"]]
        assert episode["length"] == length and own["episode_index"] == [row["episode_index"]] * length
        assert set(own["index"]) <= set(pd.read_parquet(path_of(info["data_path"], "data"))["index"])
        assert path_of(lerobot._EPISODES_PATH, "meta/episodes").exists()
        assert {tasks.iloc[index].name for index in own["task_index"]} == {row["prompt"]} == set(episode["tasks"])
        np.testing.assert_allclose(own["timestamp"], np.arange(length) / 10, atol=1e-6)
        actions = json.loads(source.with_suffix(".actions.json").read_bytes())[:length]
        np.testing.assert_allclose(own["action"], actions, rtol=1e-6)
        np.testing.assert_allclose(episode["stats/action/max"], np.max(actions, 0), rtol=1e-6)
        assert path_of(info["video_path"], f"videos/{CAMERA}").read_bytes() == source.read_bytes()
        shown += [np.asarray(frame) / 255 for frame in read_clip(source)[:length]]

    stats, actions = json.loads((out / "meta/stats.json").read_text()), np.array(frames["action"])
    np.testing.assert_allclose(stats["action"]["q10"], np.quantile(actions, 0.1, 0), atol=1e-6)
    np.testing.assert_allclose(stats["action"]["std"], actions.std(0), atol=1e-6)
    for key, function in {"mean": np.mean, "std": np.std, "q50": np.median}.items():
        np.testing.assert_allclose(stats[CAMERA][key], function(shown, (0, 1, 2))[:, None, None], atol=0.01)


def test_each_split_is_a_data_set_with_its_own_statistics(episodes, out):
    export_batch(episodes, out, "lerobot", split=0.5)
    sides = [{row["file_name"] for row in rows_of(out / name / "meta/samples.jsonl")} for name in ("train", "test")]
    assert {"given.mp4", "a/plan.v1.mp4"} in sides and {"cut.mp4", "long.mp4"} in sides
    stats = json.loads((out / "train/meta/stats.json").read_text())
    assert stats["action"]["count"] == [sum(LENGTHS[name] for name in sides[0])]


def test_a_world_models_rollouts_are_episodes(ours, tmp_path, out):
    sim = ours("bimanual", Cosmos3WorldPipeline)
    smooth_frames(1, 32, 32)[0].save(tmp_path / "first.png")
    rows = np.zeros((8, 59))
    rows[:, 0] = np.linspace(-1, 1, 8)
    (tmp_path / "moves.json").write_text(json.dumps(rows.tolist()))
    job = {"prompt": "a", "image": tmp_path / "first.png", "actions": tmp_path / "moves.json", "size": "32x32"}
    job |= {"normalized": True, "domain": "camera_pose", "frames": 5}
    assert render_batch(job, tmp_path / "worlds", sim, progress=False).failed == {}
    export_batch(tmp_path / "worlds", out, "lerobot")
    np.testing.assert_allclose(table(out, "data")["action"], rows[:4], atol=1e-6)


def test_what_is_no_episode_of_this_robot_is_refused(solids, episodes, out):
    with pytest.raises(ValueError, match=r"holds MP4 videos with actions, and .*png is none"):
        export_batch(solids, out, "lerobot")
    write_clip(episodes / "mine.mp4", smooth_frames(5, 32, 48), fps=30)
    (episodes / "mine.actions.json").write_text(json.dumps([[0] * 10] * 4))
    write_rows(episodes / "metadata.jsonl", [*rows_of(episodes / "metadata.jsonl"), {"file_name": "mine.mp4"}])
    with pytest.raises(ValueError, match=r"have one fps, but given\.mp4 has 10.* and mine\.mp4 has 30"):
        export_batch(episodes, out, "lerobot")
    assert not out.exists()
