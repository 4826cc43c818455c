"""Images, videos and actions, through the real clients and requests shaped like those of NVIDIA's cookbook."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import av
import numpy as np
import pytest
import torch
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image

from omni_pipelines import Cosmos3ActionPipeline, Cosmos3TransferPipeline, Cosmos3VideoPipeline, ServerLimits
from omni_pipelines.spec.recipes import DROID_POLICY
from tests.helpers.adapters import random_adapter
from tests.helpers.checkpoints import assert_close, load
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.serving import data_url, picture_of, png, serving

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


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_clip(folder / "clip.mp4", FRAMES)
    return folder


@pytest.fixture(scope="module")
def nano(folder_of):
    pipe = load(folder_of("nano"))
    pipe.load_lora_weights(random_adapter(0), "style")
    pipe.set_adapters([])
    return pipe


@pytest.fixture(scope="module")
def client(nano, media):
    with serving(nano, allowed_local_media_path=media) as running:
        yield running


def assert_same_picture(served, expected):
    assert np.abs(np.int16(picture_of(served)) - np.int16(expected)).max() <= 1


def assert_same_clip(data, output, tmp_path):
    assert np.array_equal(read_clip(io.BytesIO(data)), read_clip(output.save(tmp_path / "expected.mp4")[0]))


def test_a_served_picture_equals_the_pipelines(client, nano):
    extra = {"seed": 5, "num_inference_steps": 3}
    reply = client.openai.images.generate(prompt="a cube", size="80x48", n=2, quality="auto", extra_body=extra)
    expected = nano("a cube", width=80, height=48, num_images_per_prompt=2, **extra).images
    assert [picture_of(one.b64_json).tobytes() for one in reply.data] == [one.tobytes() for one in expected]


@pytest.mark.parametrize("nest", ["extra_args", "extra_params"])
def test_the_cookbooks_image_is_refused_only_for_its_wish_for_a_guardrail(client, nano, nest):
    fields = {"guidance_scale": 6.0, "flow_shift": 10.0, "seed": 0, "num_inference_steps": 2, "prompt": CAPTION}
    refused, reply = (
        client.draw(**fields, size="80x48", n=1, **{nest: {"use_resolution_template": False, "guardrails": wanted}})
        for wanted in (True, False)
    )
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "guardrails")
    expected = nano(**fields, width=80, height=48, add_resolution_template=False).images[0]
    assert_same_picture(reply.json()["data"][0]["b64_json"], expected)


def test_other_formats_and_unknown_fields(client):
    reply = client.draw(**SMALL, output_format="jpeg", response_format="file", vae_use_slicing=True, **{"é\n": 1})
    assert Image.open(io.BytesIO(reply.content)).format == "JPEG"
    assert reply.headers["X-Omni-Warning"] == "These fields were ignored: %C3%A9%0A."


def test_a_picture_takes_the_pipelines_own_count_and_a_clips_flags(client):
    reply = client.draw(**SMALL, **BARE, num_images_per_prompt=2, step_cache=False)
    assert len(reply.json()["data"]) == 2 and "X-Omni-Warning" not in reply.headers


def test_seconds_count_at_the_rate_of_the_input_and_an_empty_control_is_derived(client, tmp_path):
    source = write_clip(tmp_path / "slow.mp4", FRAMES, fps=10).read_bytes()
    fields = SMALL | {"prompt": "a", "seconds": 0.5, "num_video_frames_per_chunk": 5, "edge": '{"control_path": ""}'}
    job = client.finished(client.post("/v1/videos", data=fields, files={"input_reference": source}))
    assert (job["status"], job["fps"], job["num_frames"]) == ("completed", 10, 5)


def test_openais_mask_is_transparent_and_comfyuis_white(client, nano):
    white = Image.new("L", (80, 48))
    white.paste(255, (40, 0, 80, 48))
    transparent = FRAMES[0].copy()
    transparent.putalpha(white.point(lambda value: 255 - value))
    white_paint = Image.new("RGB", (80, 48), "white")
    white_paint.putalpha(transparent.getchannel("A"))
    extra = {"seed": 1, "num_inference_steps": 2}
    expected = nano("a cube", image=FRAMES[0], mask_image=white, **extra).images[0]
    for mask in (white, transparent, white_paint):
        reply = client.openai.images.edit(image=[png(FRAMES[0])], mask=png(mask), prompt="a cube", extra_body=extra)
        assert_same_picture(reply.data[0].b64_json, expected)


def test_an_edit_in_json_takes_urls_for_the_image_and_the_mask(client, nano):
    mask = Image.new("L", (80, 48))
    mask.paste(255, (0, 0, 80, 16))
    files = {"images": [{"image_url": data_url(png(FRAMES[1]))}], "mask": {"image_url": data_url(png(mask))}}
    reply = client.post("/v1/images/edits", json={"prompt": "a cone", "seed": 2, "steps": 2} | files)
    expected = nano("a cone", image=FRAMES[1], mask_image=mask, seed=2, num_inference_steps=2).images[0]
    assert_same_picture(reply.json()["data"][0]["b64_json"], expected)


def test_short_names_the_query_and_fields_that_agree(client, nano):
    fields = {"prompt": "a cone", "size": "80x48", "width": 80, "aspect_ratio": "16:9", "steps": 2, "guidance": "2.5"}
    fields |= {"extra_body": {"extra_args": {"guidance_scale": 2.5}}, "n": 1, "num_outputs_per_prompt": "1"}
    reply = client.post("/v1/images/generations?seed=9&api-version=1", json=fields)
    expected = nano("a cone", width=80, height=48, num_inference_steps=2, guidance_scale=2.5, seed=9).images[0]
    assert_same_picture(reply.json()["data"][0]["b64_json"], expected)
    assert "X-Omni-Warning" not in reply.headers


def test_a_trained_size_agrees_with_its_resolution(client):
    assert client.draw(size="320x192", resolution="256p", aspect_ratio="16:9", steps=1).json()["size"] == "320x192"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("images/generations", {"quality": "hd"}, "quality"),
        ("images/generations", {"cfg_scale": 3}, "cfg_scale"),
        ("images/generations", {"height": 64}, "size"),
        ("images/generations", {"resolution": 480}, "resolution"),
        ("images/generations", {"aspect_ratio": "3:4"}, "aspect_ratio"),
        ("images/generations", {"steps": 4}, "steps"),
        ("images/generations", {"seconds": 2}, "seconds"),
        ("images/generations", {"video_url": "a.mp4"}, "video_url"),
        ("images/generations", {"session": "mine"}, "session"),
        ("images/generations", {"use_guardrails": "true"}, "use_guardrails"),
        ("images/generations", {"lora": {"name": "style", "weight": 0.5}}, "weight"),
        ("images/generations", {"lora": {"name": "style", "path": "/loras/other.safetensors"}}, "lora"),
        (
            "images/generations",
            {"negative_metadata_mode": "none", "add_negative_template": True},
            "negative_metadata_mode",
        ),
        ("images/edits", {"images": [{"file_id": "file-1"}]}, "images"),
        ("videos", {"enable_safety_checker": True}, "enable_safety_checker"),
        ("videos", {"seconds": 1, "fps": 16, "num_frames": 9}, "seconds"),
        ("videos", {"fps": 10, "action_fps": 15}, "action_fps"),
        ("videos", {"generate_sound": False, "audio_duration": 1}, "audio_duration"),
        ("videos", {"generate_sound": True, "sound_duration": 0}, "sound_duration"),
        ("videos", {"enable_sound": False, "audio_reference": {"audio_url": "a.wav"}}, "audio_reference"),
        ("videos", {"output_format": "gif"}, "output_format"),
        ("videos", {"output_compression": 50}, "output_compression"),
        ("videos", {"enable_teacache": True}, "enable_teacache"),
        ("videos", {"domain_name": "av", "domain_id": 6}, "domain_id"),
        ("videos", {"edge": False, "control_type": "edge"}, "control_type"),
        ("videos", {"edge": {"preset_edge_threshold": "low"}, "edge_threshold": "high"}, "preset_edge_threshold"),
        ("videos", {"image_reference": "a.png", "video_path": "a.mp4"}, "video_path"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(client, path, fields, param):
    reply = client.post(f"/v1/{path}", json=SMALL | {"prompt": "a cube"} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param), reply.text


def test_sglangs_names_for_a_reference_and_for_audio(client, nano, media, tmp_path):
    fields = FORM | {"video_path": str(media / "clip.mp4"), "seconds": 0.4, "audio_duration": 0.375, **BARE}
    reply = client.post("/v1/videos/sync", json=fields)
    assert int(reply.headers["Content-Length"]) == len(reply.content)
    assert av.open(io.BytesIO(reply.content)).streams.audio
    expected = Cosmos3VideoPipeline.from_pipe(nano)(**CALL, num_frames=9, video=media / "clip.mp4", enable_sound=True)
    assert_same_clip(reply.content, expected, tmp_path)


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


@pytest.mark.parametrize("path", ["images/generations", "videos/sync"])
def test_a_negative_prompt_is_checked_when_it_would_be_drawn(nano, path):
    class Fussy:
        def check_video_safety(self, frames):
            return frames

        def check_text_safety(self, prompt):
            return "secret" not in prompt

    fields = SMALL | {"prompt": "a cube", "negative_prompt": "a secret", "guardrails": True}
    fields |= {"num_frames": 5} if path == "videos/sync" else {}
    with serving(Cosmos3VideoPipeline.from_pipe(nano, safety_checker=Fussy())) as guarded:
        low, high = (guarded.post(f"/v1/{path}", json=fields | {"guidance": scale}) for scale in (0.5, 2))
    assert (low.json()["error"]["code"], high.status_code) == ("content_policy_violation", 200)


def test_callers_share_no_cached_prompt(client, nano):
    def bytes_kept_after(name, **fields):
        body = SMALL | {"prompt": "a cube that only one caller has asked for"} | fields
        assert client.post("/v1/images/generations", json=body, headers={"Authorization": f"Bearer {name}"}).ok
        return nano.sessions.nbytes

    nano.sessions.clear()
    first = bytes_kept_after("ann")
    assert [bytes_kept_after("ann"), bytes_kept_after("bob")] == [first, 2 * first]
    assert bytes_kept_after("bob", cache_salt="mine") == 3 * first


def test_requests_share_forward_passes_and_choose_their_adapters(client, nano):
    loras = [None, {"name": "style", "scale": 0.5}] * 4
    sizes = []
    hook = nano.transformer.register_forward_pre_hook(lambda _, args: sizes.append(sum(x.batch for x in args[0])))
    with ThreadPoolExecutor(8) as pool:
        slow = SMALL | {"num_inference_steps": 40}
        replies = list(pool.map(lambda n: client.draw(**slow, prompt=f"cube {n}", seed=n, lora=loras[n]), range(8)))
    hook.remove()
    assert max(sizes) > 2  # A request has two branches.
    for n, reply in enumerate(replies):
        expected = nano(
            f"cube {n}", seed=n, width=80, height=48, num_inference_steps=40, lora=loras[n] and {"style": 0.5}
        )
        assert_same_picture(reply.json()["data"][0]["b64_json"], expected.images[0])
    assert client.openai.models.list().data[0].adapters == ["style"]


def test_a_job_from_start_to_end_with_openais_client(client, nano, tmp_path):
    videos, extra = client.openai.videos, {"fps": 9, "seed": 0, "extra_params": {"num_inference_steps": 2}}
    job = videos.create(prompt="a cube", size="80x48", seconds="1", input_reference=png(FRAMES[0]), extra_body=extra)
    done = videos.poll(job.id)
    assert (done.status, done.progress, done.size, done.seconds) == ("completed", 100, "80x48", "1")
    call = {"width": 80, "height": 48, "num_frames": 9, "fps": 9, "seed": 0, "num_inference_steps": 2}
    expected = Cosmos3VideoPipeline.from_pipe(nano)("a cube", image=FRAMES[0], **call)
    assert_same_clip(videos.download_content(job.id).read(), expected, tmp_path)

    second = videos.create(prompt="a cone", size="80x48", seconds="1", extra_body=extra)
    assert [one.id for one in videos.list(limit=1)][:2] == [second.id, job.id]
    assert videos.delete(job.id).deleted and videos.delete(second.id).deleted
    assert client.get(f"/v1/videos/{job.id}").status_code == 404


@pytest.mark.parametrize("encoding", ["multipart", "urlencoded", "json"])
def test_the_cookbooks_clip_with_sound_in_each_encoding(client, nano, tmp_path, encoding):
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
    assert_same_clip(reply.content, expected, tmp_path)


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
    assert_same_clip(reply.content, expected, tmp_path)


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
    assert_same_clip(client.get(f"/v1/videos/{job['id']}/content").content, expected, tmp_path)
    if mode != "forward_dynamics":
        assert_close(torch.tensor(job["action"]["data"]), expected.actions[0], 1e-6)
        assert (job["action"]["shape"], job["action"]["domain_id"]) == ([8, 9], 1)


def test_robots_in_both_reply_formats(client, nano):
    joints = np.linspace(0, 1, 14, dtype=np.float32).reshape(2, 7)
    observation = {"prompt": "Go", "seed": 3, "observation/image": np.array(FRAMES[0])}
    observation |= {"observation/joint_position": joints, "observation/gripper_position": np.float32(0.25)}
    call = {"image": FRAMES[0], "state": [*joints[1], 0.25], "seed": 3, "output_type": "actions"}
    expected = Cosmos3ActionPipeline.from_pipe(nano)("Go", **DROID_POLICY, **call).actions[0]

    nvidia = WebsocketClientPolicy("127.0.0.1", client.port)
    assert nvidia.get_server_metadata() == {}
    assert_close(torch.tensor(nvidia.infer(observation)["action"]), expected, 1e-6)
    with pytest.raises(RuntimeError, match="needs `observation/image`, as an array"):
        nvidia.infer(observation | {"observation/image": "/some/file.png"})

    vllm = WebsocketClientPolicy(f"ws://127.0.0.1:{client.port}/v1/realtime/robot/openpi")
    assert vllm.get_server_metadata()["image_resolution"] == [540, 640]
    assert vllm.infer({"prompt": "Go"})["type"] == "error"
    assert vllm.infer({"endpoint": "reset"}) == {"status": "reset successful"}
    view = observation.pop("observation/image")
    cameras = ("wrist_image_left", "exterior_image_1_left", "exterior_image_2_left")
    actions = vllm.infer(observation | {f"observation/{name}": view for name in cameras})
    assert (actions.shape, actions.dtype) == ((32, 8), np.float32)
