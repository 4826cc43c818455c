"""Videos, transfers and actions, through OpenAI's client and requests like those of NVIDIA's cookbook."""

import io
import json
from unittest import mock

import av
import numpy as np
import pytest
import torch

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3TransferPipeline, Cosmos3VideoPipeline, ServerLimits
from tests.helpers.checkpoints import assert_close
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.serving import data_url, png, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*(videos|Sora|negative_prompt.json|is not made for)")
FRAMES = smooth_frames(9)
CAPTION = json.dumps({"subjects": [{"description": "a cube"}]}, separators=(",", ":"))
BARE = {"use_resolution_template": False, "use_duration_template": False, "guardrails": False}
FORM = {"prompt": CAPTION, "negative_prompt": "no", "size": "80x48", "num_frames": "9", "fps": "24", "seed": "0"}
FORM |= {"num_inference_steps": "2", "guidance_scale": "6.0", "flow_shift": "10.0"}
CALL = {"prompt": CAPTION, "negative_prompt": "no", "width": 80, "height": 48, "fps": 24, "seed": 0}
CALL |= {"num_inference_steps": 2, "guidance_scale": 6, "flow_shift": 10}
CALL |= {"add_resolution_template": False, "add_duration_template": False}
SMALL = {"size": "80x48", "num_inference_steps": 3}


def assert_same_video(data, output, tmp_path):
    assert np.array_equal(read_clip(io.BytesIO(data)), read_clip(output.save(tmp_path / "expected.mp4")[0]))


def test_seconds_count_at_the_rate_of_the_input_and_an_empty_control_is_derived(client, tmp_path):
    source = write_clip(tmp_path / "slow.mp4", FRAMES, fps=10).read_bytes()
    fields = SMALL | {"prompt": "a", "seconds": 0.5, "num_video_frames_per_chunk": 5, "edge": '{"control_path": ""}'}
    job = client.finished(client.post("/v1/videos", data=fields, files={"input_reference": source}))
    assert (job["status"], job["fps"], job["num_frames"]) == ("completed", 10, 5)


def test_seconds_count_at_the_default_rate_without_a_second_plan(client):
    with mock.patch.object(Cosmos3VideoPipeline, "plan", autospec=True, side_effect=Cosmos3VideoPipeline.plan) as plan:
        job = client.finished(client.post("/v1/videos", json=SMALL | {"prompt": "a", "seconds": 0.375}))
    assert (job["fps"], job["num_frames"], plan.call_count) == (24, 9, 1)


def test_sglangs_names_for_a_reference_and_for_audio(client, nano, media, tmp_path):
    fields = FORM | {"video_path": str(media / "clip.mp4"), "seconds": 0.4, "audio_duration": 0.375, **BARE}
    reply = client.post("/v1/videos/sync", json=fields)
    assert int(reply.headers["Content-Length"]) == len(reply.content)
    assert av.open(io.BytesIO(reply.content)).streams.audio
    expected = Cosmos3VideoPipeline.from_pipe(nano)(**CALL, num_frames=9, video=media / "clip.mp4", enable_sound=True)
    assert_same_video(reply.content, expected, tmp_path)


@pytest.mark.parametrize("field", ["video", "control_reference"])
def test_a_videos_frames_are_measured_before_one_is_converted(nano, media, field):
    fields = SMALL | {"prompt": "a cube", "control_type": "edge"}
    with (
        serving(nano, limits=ServerLimits(max_input_pixels=80 * 48 - 1)) as strict,
        mock.patch("omni_pipelines.media.read.VideoFile", side_effect=AssertionError),
    ):
        reply = strict.post("/v1/videos", data=fields, files={field: (media / "clip.mp4").read_bytes()})
    assert reply.status_code == 400 and "3,840, and this server allows 3,839" in reply.text


def test_a_video_that_keeps_its_inputs_size_counts_at_that_size(nano, tmp_path):
    source = write_clip(tmp_path / "odd.mp4", smooth_frames(5, 52, 84)).read_bytes()
    fields = {"prompt": "a cube", "strength": 1, "steps": 1}
    with serving(nano, limits=ServerLimits(max_pixels=80 * 48)) as strict:
        own_size, stated = (
            strict.post("/v1/videos/sync", data=fields | size, files={"video": source})
            for size in ({}, {"size": "80x48"})
        )
    assert "4,368, and this server allows 3,840" in own_size.text and stated.ok


def test_a_job_from_start_to_end_with_openais_client(client, nano, tmp_path):
    videos, extra = client.openai.videos, {"fps": 9, "seed": 0, "extra_params": {"num_inference_steps": 2}}
    job = videos.create(prompt="a cube", size="80x48", seconds="1", input_reference=png(FRAMES[0]), extra_body=extra)
    done = videos.poll(job.id)
    assert (done.status, done.progress, done.size, done.seconds) == ("completed", 100, "80x48", "1")
    call = {"width": 80, "height": 48, "num_frames": 9, "fps": 9, "seed": 0, "num_inference_steps": 2}
    expected = Cosmos3VideoPipeline.from_pipe(nano)("a cube", image=FRAMES[0], **call)
    assert_same_video(videos.download_content(job.id).read(), expected, tmp_path)

    second = videos.create(prompt="a cone", size="80x48", seconds="1", extra_body=extra)
    assert [one.id for one in videos.list(limit=1)][:2] == [second.id, job.id]
    assert videos.delete(job.id).deleted and videos.delete(second.id).deleted
    assert client.get(f"/v1/videos/{job.id}").status_code == 404


@pytest.mark.parametrize("encoding", ["multipart", "urlencoded", "json"])
def test_the_cookbooks_video_with_audio_in_each_encoding(client, nano, tmp_path, encoding):
    form = FORM | {"generate_sound": "true", "sound_duration": "0.375", "extra_params": json.dumps(BARE)}
    reference = {"image_reference": json.dumps({"image_url": data_url(png(FRAMES[0]))})}
    body = {
        "multipart": {"data": form, "files": {"input_reference": ("first.png", png(FRAMES[0]))}},
        "urlencoded": {"data": form | reference},
        "json": {"json": form | reference},
    }[encoding]
    reply = client.post("/v1/videos/sync", **body)
    assert reply.headers["Content-Type"] == "video/mp4" and av.open(io.BytesIO(reply.content)).streams.audio
    expected = Cosmos3VideoPipeline.from_pipe(nano)(**CALL, num_frames=9, image=FRAMES[0], enable_sound=True)
    assert_same_video(reply.content, expected, tmp_path)


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "upload"])
def test_the_cookbooks_transfer(client, nano, media, tmp_path, monkeypatch, dialect):
    monkeypatch.chdir(media.parent)
    chunks = {"control_guidance": 1.5, "num_video_frames_per_chunk": 5, "num_conditional_frames": 1, "max_frames": 9}
    extra = BARE | chunks | {"aspect_ratio": "16,9", "share_vision_temporal_positions": True}
    extra |= {"num_first_chunk_conditional_frames": 0}
    extra |= {
        "vllm": {"edge": {"control_path": f"{media.name}/clip.mp4", "preset_edge_threshold": "medium"}},
        "sglang": {"control_path": str(media / "clip.mp4"), "control_hint": "edge"},
        "upload": {"control_type": "edge"},
    }[dialect]
    files = {"control_reference": (media / "clip.mp4").read_bytes()} if dialect == "upload" else None
    reply = client.post("/v1/videos/sync", data=FORM | {"extra_params": json.dumps(extra)}, files=files)
    assert reply.ok, reply.text
    expected = Cosmos3TransferPipeline.from_pipe(nano)(**CALL, **chunks, controls={"edge": media / "clip.mp4"})
    assert_same_video(reply.content, expected, tmp_path)


@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics", "policy"])
def test_the_cookbooks_actions(client, nano, media, tmp_path, mode):
    rows = torch.linspace(-1, 1, 72).view(8, 9).tolist()
    extra = {"action_mode": mode, "domain_name": "av", "action_chunk_size": 8, "image_size": 256}
    extra |= {"view_point": "ego_view", "guardrails": False}
    extra |= {"action": rows} if mode == "forward_dynamics" else {"raw_action_dim": 9}
    size = {"forward_dynamics": "80x48", "inverse_dynamics": None, "policy": "320x192"}[mode]
    form = FORM | {"prompt": " ", "size": size, "guidance_scale": "1.0", "extra_params": json.dumps(extra)}
    seen = {"video": media / "clip.mp4"} if mode == "inverse_dynamics" else {"image": FRAMES[0]}
    reference = seen["video"].read_bytes() if "video" in seen else png(FRAMES[0])
    job = client.finished(client.post("/v1/videos", data=form, files={"input_reference": reference}))

    call = {"domain_name": "av", "chunk_size": 8, "fps": 24, "num_inference_steps": 2, "seed": 0, "flow_shift": 10}
    expected = Cosmos3ActionPipeline.from_pipe(nano)(" ", **call, **seen, actions=extra.get("action"))
    assert_same_video(client.get(f"/v1/videos/{job['id']}/content").content, expected, tmp_path)
    if mode != "forward_dynamics":
        assert_close(torch.tensor(job["action"]["data"]), expected.actions[0], 1e-6)
        assert (job["action"]["shape"], job["action"]["domain_id"]) == ([8, 9], 1)
