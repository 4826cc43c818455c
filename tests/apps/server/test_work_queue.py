"""Clients that leave, and requests that fail beside others."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from omni_pipelines import Cosmos3ImagePipeline, ServerLimits, TextPipeline
from tests.helpers.serving import serving, until

SMALL = {"size": "32x32", "num_inference_steps": 2}
SHORT_VIDEO = SMALL | {"prompt": "a cube", "num_frames": 5}
ENDLESS = {"size": "256x256", "num_inference_steps": 10_000}
PATIENT = ServerLimits(max_steps=10_000, queue_size=2)


def test_the_guardrail_stays_on_and_refuses_one_request_alone(ours):
    class Fussy:
        def check_video_safety(self, frames):
            return frames

        def check_text_safety(self, prompt):
            return "secret" not in prompt

    guarded = Cosmos3ImagePipeline.from_pipe(ours("mini"), safety_checker=Fussy())
    prompts = ["a cube", "a cone", "a secret", "a sphere"]
    with serving(guarded) as client, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: client.draw(**SMALL, prompt=prompt, guardrails=False), prompts))
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200]
    assert replies[2].json()["error"]["code"] == "content_policy_violation"
    assert "cannot turn the guardrail off" in replies[0].headers["X-Omni-Warning"]


def test_a_client_that_leaves_cancels_its_work(ours):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8000, "n": 10, "ignore_eos": True}
    asked = [
        ("images/generations", SHORT_VIDEO | ENDLESS | {"num_frames": None}),
        ("videos/sync", SHORT_VIDEO | ENDLESS),
    ]
    with serving(ours("mini"), TextPipeline.from_pipe(ours("mini")), limits=PATIENT) as client:
        for path, body in [*asked, ("chat/completions", chat)]:
            with pytest.raises(requests.Timeout):
                client.post(f"/v1/{path}", json=body, timeout=0.5)
            until(lambda: client.metric("omni_requests_admitted") == client.metric("omni_calls_running") == 0, 20)
        with client.post("/v1/chat/completions", json=chat | {"stream": True}, stream=True) as stream:
            assert stream.ok and client.metric("omni_calls_running") == 1
        until(lambda: client.metric("omni_calls_running") == 0, 20)
