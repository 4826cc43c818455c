"""What the routes for images and for videos share."""

from unittest import mock

import pytest

from omni_pipelines import Cosmos3VideoPipeline
from tests.helpers.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*(videos|Sora|negative_prompt.json|is not made for)")
SMALL = {"size": "80x48", "num_inference_steps": 3}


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


def test_a_size_past_the_limit_is_refused_before_a_video_is_opened_for_its_frame_rate(client):
    fields = {"prompt": "a cube", "size": "2048x2048", "seconds": 1, "video_path": "clip.mp4"}
    with mock.patch.object(Cosmos3VideoPipeline, "plan") as plan:
        reply = client.post("/v1/videos", json=fields)
    assert not plan.called
    assert reply.status_code == 400 and "max_pixels" in reply.text
