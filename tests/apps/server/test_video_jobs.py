"""Jobs: their progress, their list and how long they are kept."""

import gc

import pytest

from omni_pipelines import ServerLimits
from omni_pipelines.dialects.http_fields import Fields
from tests.helpers.media import smooth_frames, write_clip
from tests.helpers.serving import serving, until

SMALL = {"size": "32x32", "num_inference_steps": 2}
SHORT_VIDEO = SMALL | {"prompt": "a cube", "num_frames": 5}
PATIENT = ServerLimits(max_steps=10_000, queue_size=2)


@pytest.mark.filterwarnings("ignore:.*(videos|Sora)")
def test_a_list_goes_on_after_a_deleted_job_and_no_job_keeps_an_unused_field(ours):
    with serving(ours("mini")) as client:
        fields = SHORT_VIDEO | {"notes": "x" * 2**20}
        ids = [client.finished(client.post("/v1/videos", data=fields))["id"] for _ in range(3)]
        gc.collect()
        assert not any(type(kept) is Fields and "notes" in kept._ignored for kept in gc.get_objects())
        deleted = [client.openai.videos.delete(job.id).id for job in client.openai.videos.list(limit=2)]
    assert deleted == ids[::-1]


def test_a_job_states_the_size_of_the_video_that_it_made(ours, tmp_path):
    video = write_clip(tmp_path / "in.mp4", smooth_frames(3, 36, 52)).read_bytes()
    fields = {"prompt": "a green cone", "strength": 1, "num_inference_steps": 1}
    with serving(ours("mini")) as client:
        job = client.finished(client.post("/v1/videos", data=fields, files={"input_reference": video}))
    assert job["size"] == "52x36"


def test_a_full_queue_progress_and_deleting_a_running_job(ours):
    with serving(ours("mini"), limits=PATIENT) as client:
        long = SHORT_VIDEO | {"size": "64x64", "num_inference_steps": 1000}
        paths = [f"/v1/videos/{client.post('/v1/videos', json=long).json()['id']}" for _ in range(2)]
        assert client.draw(**SMALL).status_code == 429
        until(lambda: 0 < client.get(paths[0]).json()["progress"] < 95)
        assert client.get(f"{paths[0]}/content").status_code == 404
        assert all(client.delete(path).ok for path in paths)
        until(lambda: client.draw(**SMALL).ok, 20)


def test_finished_videos_have_a_budget_and_expire(ours, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with serving(ours("mini"), limits=ServerLimits(max_stored_bytes=2**17)) as client:
        ids = [client.finished(client.post("/v1/videos", json=SHORT_VIDEO))["id"] for _ in range(3)]
        assert [job["id"] for job in client.get("/v1/videos?order=asc").json()["data"]] == ids[1:]
        assert len(list(tmp_path.glob("*/*.mp4"))) == 2
    assert not list(tmp_path.iterdir())
    with serving(ours("mini"), limits=ServerLimits(keep_seconds=1)) as client:
        path = f"/v1/videos/{client.post('/v1/videos', json=SHORT_VIDEO).json()['id']}"
        until(lambda: client.get(path).status_code == 404)
        assert not list(tmp_path.iterdir())
