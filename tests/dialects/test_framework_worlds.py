"""cosmos-framework's jobs for the Sim checkpoints."""

import json

import numpy as np
import pytest

from omni_pipelines import Cosmos3WorldPipeline, JobFileError, load_jobs, render_batch
from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import quiet
from tests.helpers.media import read_clip, smooth_frames, write_clip

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|is not made for)")
BIMANUAL = {"name": "arm", "prompt": "a kitchen", "num_frames": 9, "action_chunk_size": 8, "fps": 30, "seed": 2}
BIMANUAL |= {"domain_name": "agibotworld", "vision_path": "first.png", "action_path": "moves.json"}
TRANSFER = {"name": "street", "prompt": "a street", "model_mode": "video2video", "autoregressive": True, "seed": 2}
TRANSFER |= {"num_frames": 5, "max_frames": 5, "num_video_frames_per_chunk": 5, "fps": 30, "num_steps": 4, "shift": 5}
TRANSFER |= {"guidance": 1, "control_guidance": 1, "prompt_upsampling": False, "depth": {"control_path": "depth.mp4"}}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smooth_frames(1, 32, 48)[0].save("first.png")
    write_clip("depth.mp4", smooth_frames(9, 32, 32))
    rows, names = [[0.3] * 9 + [0] * 50] * 8, ["agibotworld"] * 4 + ["camera_pose"] * 4
    sidecar = {"action_space": "normalized_unified_v1", "action": rows, "domain_names": names}
    (tmp_path / "moves.json").write_text(json.dumps(sidecar))


def test_a_bimanual_job_is_the_librarys_rollout_and_is_not_rendered_twice(folder_of, tmp_path, capsys):
    job = BIMANUAL | {"model_mode": "FORWARD_DYNAMICS", "image_size": 480, "content_crop_box": [0, 0, 48, 32]}
    (tmp_path / "jobs.jsonl").write_text(json.dumps(job))
    for _ in range(2):
        assert main(["batch", "jobs.jsonl", "-m", str(folder_of("bimanual")), "-o", "out"]) == 0
    assert "0 rendered, 1 already done" in capsys.readouterr().out
    sim = quiet(Cosmos3WorldPipeline.from_pretrained(folder_of("bimanual")))
    sim("a kitchen", image="first.png", actions="moves.json", fps=30, seed=2).save("own.mp4")
    assert np.array_equal(read_clip("out/arm.mp4"), read_clip("own.mp4"))


def test_a_transfer_job_is_the_librarys_rollout(folder_of):
    sim = quiet(Cosmos3WorldPipeline.from_pretrained(folder_of("sim-transfer")))
    with pytest.warns(UserWarning, match="has no effect"):
        assert not render_batch(TRANSFER | {"size": "32x32"}, "out", sim, progress=False).failed
    sim("a street", controls={"depth": "depth.mp4"}, num_frames=5, fps=30, height=32, width=32, seed=2).save("own.mp4")
    assert np.array_equal(read_clip("out/street.mp4"), read_clip("own.mp4"))


def test_a_dry_run_prints_rows_that_give_the_same_jobs(folder_of, tmp_path, capsys):
    (tmp_path / "jobs.json").write_text(json.dumps(BIMANUAL | {"kv_cache_inference_size": 4, "attention_sink_size": 2}))
    assert main(["batch", "jobs.json", "-m", str(folder_of("bimanual")), "--dry-run"]) == 0
    (job,) = load_jobs(json.loads(capsys.readouterr().out))
    assert [job] == load_jobs("jobs.json", pipeline="world")
    assert job.arguments.items() >= {"window_frames": 4, "sink_frames": 2}.items()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (BIMANUAL | {"model_mode": "policy"}, "`model_mode` should be one of forward_dynamics"),
        (BIMANUAL | {"action_chunk_size": 4}, "one more than `action_chunk_size`"),
        (BIMANUAL | {"content_crop_box": [0, 0, 32, 32]}, "Crop the image first"),
        (BIMANUAL | {"kv_cache_frustum_path": "view.json"}, "does not have"),
        (TRANSFER | {"guidance": 3}, "`guidance_scale` does not apply"),
        (TRANSFER | {"edge": True}, "one control"),
        (TRANSFER | {"vision_path": "depth.mp4"}, "no `vision_path`"),
    ],
)
def test_what_a_rollout_cannot_do_is_refused_by_name(job, message):
    with pytest.raises(JobFileError, match=message):
        load_jobs(job, pipeline="world")
