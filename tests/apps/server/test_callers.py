"""Keys, and what each caller can see of the others."""

import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus

from omni_pipelines import ServerLimits
from tests.helpers.serving import Client, serving

VIDEO = {"prompt": "a green cone", "size": "32x32", "num_inference_steps": 1, "num_frames": 3}


@pytest.mark.parametrize("keys", [["carol", "dave"], None])
def test_a_caller_cannot_see_or_delete_the_job_of_another(ours, keys):
    with serving(ours("mini"), api_key=keys) as client:
        carol, dave = Client(client.port, "carol"), Client(client.port, "dave")
        job_id = carol.finished(carol.post("/v1/videos", json=VIDEO))["id"]
        path, absent = f"/v1/videos/{job_id}", dave.get("/v1/videos/video_0").json()
        assert [reply.json() for reply in (dave.get(path), dave.get(f"{path}/content"), dave.delete(path))] == [
            absent
        ] * 3
        assert dave.get("/v1/videos").json()["data"] == []
        assert [job["id"] for job in carol.get("/v1/videos").json()["data"]] == [job_id]
        assert carol.get(f"{path}/content").ok


def test_a_caller_that_fills_the_store_loses_its_own_jobs(ours):
    with serving(ours("mini"), limits=ServerLimits(max_stored_bytes=3 * 2**16)) as client:
        carol, dave = Client(client.port, "carol"), Client(client.port, "dave")
        ids = [caller.finished(caller.post("/v1/videos", json=VIDEO))["id"] for caller in (carol, dave, dave, dave)]
        kept = [job["id"] for caller in (carol, dave) for job in caller.get("/v1/videos?order=asc").json()["data"]]
    assert kept == [ids[0], *ids[2:]]


def test_callers_share_no_cached_prefix(pipe):
    def cached_tokens(caller):
        reply = caller.post("/v1/completions", json={"prompt": list(range(20, 90)), "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    def prefills_for_an_image(caller):
        prefills = []
        with pipe.transformer.embed_tokens.register_forward_hook(lambda *_: prefills.append(1)):
            assert caller.draw(size="32x32", num_inference_steps=1).ok
        return bool(prefills)

    with serving(pipe, api_key=["carol", "dave"]) as carol:
        callers = [carol, carol, Client(carol.port, "dave")]
        assert [cached_tokens(caller) > 0 for caller in callers] == [False, True, False]
        assert [prefills_for_an_image(caller) for caller in callers] == [True, False, True]


def test_the_key_guards_every_route_but_health(ours):
    with serving(ours("mini"), api_key="sesame") as client:
        for path in ("/v1/models", "/metrics", "/docs", "/openapi.json", "/v1/videos"):
            assert client.get(path).ok
            for wrong in ({}, {"Authorization": "Bearer é"}):
                assert client.get(path, headers=wrong).json()["error"]["code"] == "invalid_api_key"
        assert all(client.get(path, headers={}).ok for path in ("/health", "/healthz", "/v1/health/ready"))
        assert WebsocketClientPolicy("127.0.0.1", client.port, "sesame").get_server_metadata() == {}
        with pytest.raises(InvalidStatus):
            WebsocketClientPolicy("127.0.0.1", client.port, "wrong")
