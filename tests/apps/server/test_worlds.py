"""SGLang's realtime video websocket, through a real client. The keys of its messages are those of SGLang 1.0.1."""

import io
import socket
import struct
from contextlib import ExitStack
from dataclasses import replace

import msgpack
import numpy as np
import pytest
import torch
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from omni_pipelines import Cosmos3WorldPipeline, ServerLimits, World
from tests.helpers.checkpoints import quiet
from tests.helpers.media import read_clip, smooth_frames, write_clip
from tests.helpers.serving import png, serving, until

pytestmark = pytest.mark.filterwarnings("ignore:.*is not made for")
(FIRST,) = smooth_frames(1, 32, 32)
INIT = {"type": "init", "prompt": "a kitchen", "first_frame": png(FIRST), "size": "32x32", "seed": 3}
INIT |= {"condition_inputs": {"domain_name": "camera_pose"}}
ROWS = [[row / 20] * 9 + [0] * 50 for row in range(12)]
LIMITS = ServerLimits(max_worlds=2, max_body_bytes=2**20, max_pixels=64 * 64, max_input_pixels=64 * 64)
HEADER_KEYS = {"type", "request_id", "chunk_index", "content_type", "num_frames", "total_size", "frame_batch_index"}
HEADER_KEYS |= {"num_frame_batches", "is_final_frame_batch", "format", "encoding", "width", "height", "channels"}
STATS_KEYS = {"type", "session_id", "request_id", "chunk_index", "event_id", "num_batches", "num_frames", "raw_bytes"}
STATS_KEYS |= {"request_prepare_ms", "scheduler_forward_ms", "pace_wait_ms", "header_write_ms", "raw_payload_build_ms"}
STATS_KEYS |= {"raw_write_ms", "ws_write_ms", "chunk_total_ms", "ws_payload_bytes", "content_type"}


@pytest.fixture(scope="module")
def sim(folder_of):
    return quiet(Cosmos3WorldPipeline.from_pretrained(folder_of("bimanual")))


@pytest.fixture(scope="module")
def client(sim):
    with serving(sim, api_key="secret", limits=LIMITS) as running:
        yield running


@pytest.fixture(autouse=True)
def worlds(monkeypatch):
    """All that a test starts. It holds them, so only `close` can end them, and by its end that has to have happened."""
    started, start = [], World.__init__

    def noted(world, *arguments):
        start(world, *arguments)
        started.append(world)

    monkeypatch.setattr(World, "__init__", noted)
    yield started
    until(lambda: all(world.closed for world in started), seconds=30)


def player_of(client, **options):
    address = f"ws://127.0.0.1:{client.port}/v1/realtime_video/generate"
    return connect(address, **{"proxy": None, "close_timeout": 1, "additional_headers": client.headers} | options)


def send(player, message):
    player.send(msgpack.packb(message))


def steer(player, payload, event_id=None):
    send(player, {"type": "event", "kind": "action", "payload": payload, "event_id": event_id})


def receive(player):
    message = msgpack.unpackb(player.recv(60))
    if message["type"] == "frame_batch_header":
        message["payload"] = player.recv(60)
    return message


def receive_until(player, kind):
    return next(message for message in iter(lambda: receive(player), None) if message["type"] == kind)


def next_chunk(player):
    """Its batches, and its statistics."""
    messages = [receive(player)]
    while messages[-1]["type"] != "chunk_stats":
        assert messages[-1]["type"] != "error", messages[-1]
        messages.append(receive(player))
    return messages[:-1], messages[-1]


def pixels_of(batches):
    shapes = [(batch["num_frames"], batch["height"], batch["width"], 3) for batch in batches]
    arrays = [np.frombuffer(batch["payload"], np.uint8) for batch in batches]
    return np.concatenate(list(map(np.reshape, arrays, shapes)))


def stepped(sim, rows, size=32):
    """The frames of these normalized rows, where None stands still."""
    options = {"image": FIRST, "height": size, "width": size, "domain_name": "camera_pose", "normalized": True}
    with sim.start("a kitchen", seed=3, **options) as world:
        filled = torch.tensor([world.still_action.tolist() if row is None else row for row in rows])
        frames = [world.frame]
        return np.stack(frames + [frame for chunk in filled.split(8) for frame in world.step(chunk)]).astype(int)


@pytest.mark.parametrize(("size", "kind"), [(32, "frame_batch"), (64, "frame_batch_header")])
def test_a_script_gives_the_frames_of_the_library_and_then_the_world_stands_still(client, sim, size, kind):
    conditions = {"domain_id": 2, "action_rows": ROWS}
    with player_of(client) as player:
        send(player, INIT | {"size": f"{size}x{size}", "max_chunks": 3, "condition_inputs": conditions})
        chunks = [next_chunk(player) for _ in range(3)]
        with pytest.raises(ConnectionClosed, match=r"1000.*generation complete"):
            player.recv(60)
    batches = [batch for own, _ in chunks for batch in own]
    assert abs(pixels_of(batches) - stepped(sim, ROWS + [None] * 12, size)).max() <= 1
    assert batches[0].keys() == HEADER_KEYS | {"bytes_per_frame", "raw_size", "payload"}
    assert (batches[0]["type"], batches[0]["content_type"]) == (kind, "application/x-raw-rgb")
    assert [(stats["chunk_index"], stats["num_frames"]) for _, stats in chunks] == [(0, 9), (1, 8), (2, 8)]
    assert chunks[0][1].keys() == STATS_KEYS


@pytest.mark.parametrize("payload", [ROWS[9], {"mode": "state", "transitions": [{"actions": ROWS[9]}]}])
def test_a_row_is_held_from_the_chunk_that_names_its_event(client, sim, payload):
    with player_of(client) as player:
        send(player, INIT)
        chunks = [next_chunk(player)]
        steer(player, payload, event_id=7)
        while [stats["event_id"] for _, stats in chunks].count(7) < 2:
            chunks.append(next_chunk(player))
    rows = [ROWS[9] if stats["event_id"] == 7 else None for _, stats in chunks for _ in range(8)]
    assert abs(pixels_of([batch for own, _ in chunks for batch in own]) - stepped(sim, rows)).max() <= 1
    assert chunks[-1][0][0]["event_id"] == 7


@pytest.mark.parametrize("format", ["jpeg", "webp"])
def test_previews_as_sglangs_own_page_asks_for_them(client, format):
    page = {"model": "", "fps": 24, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 1}
    page |= {"realtime_causal_sink_size": None, "realtime_output_pacing": True, "output_compression": 80}
    with player_of(client) as player:
        send(player, INIT | page | {"realtime_output_format": format, "realtime_preview_max_width": 16})
        batches, _ = next_chunk(player)
        assert any(next_chunk(player)[1]["pace_wait_ms"] for _ in range(20))
    assert [(batch["num_frames"], batch["is_final_frame_batch"]) for batch in batches] == [(6, False), (3, True)]
    last = batches[1]
    image = Image.open(io.BytesIO(last["payload"][-last["payload_lengths"][-1] :]))
    assert (image.format.lower(), image.size, last["source_width"]) == (format, (16, 16), 32)


def test_faulty_first_messages_get_errors_and_a_right_one_may_follow(client, worlds):
    faults = [
        ({"type": "event"}, "`type` init"),
        ({"prompt": None}, "`prompt` is required"),
        ({"first_frame": "first.png"}, "`first_frame` is a path"),
        ({"first_frame": f"{client.address}/first.png"}, "fetches none"),
        ({"first_frame": b"no image"}, "first_frame"),
        ({"first_frame": png(Image.new("RGB", (65, 65)))}, "max_input_pixels"),
        ({"size": "128x128"}, "max_pixels"),
        ({"size": None, "first_frame": None}, "max_pixels"),
        ({"guidance_scale": 6}, "`guidance_scale` can only be 1"),
        ({"realtime_causal_kv_cache_num_frames": 900}, "not supported"),
        ({"max_chunks": 0}, "`max_chunks`"),
        ({"sede": 1}, "Did you mean `seed`"),
        ({"model": "another"}, "`model` should be"),
        ({"condition_inputs": {"domain_name": "car"}}, "camera_pose"),
        ({"condition_inputs": {"domain_name": "hand_pose", "domain_id": 2}}, "`domain_id`"),
        ({"condition_inputs": {"action_rows": [[1, 2]]}}, "`action_rows` should be [steps, 59]"),
    ]
    with player_of(client) as player:
        for changes, message in faults:
            send(player, INIT | changes)
            assert message in receive(player)["content"]
        assert all(world.closed for world in worlds)
        send(player, INIT)
        assert next_chunk(player)[1]["chunk_index"] == 0


def test_faulty_events_get_errors_and_change_nothing(client):
    payloads = [[1, 2], [], None, ["a"] * 59, [float("nan")] * 59, [[1.0] * 59], [ROWS[0], 1], {"mode": "state"}]
    events = [{"type": "event", "kind": "action", "payload": payload, "event_id": 1} for payload in payloads]
    events += [{"type": "event", "kind": "prompt", "payload": "a"}, INIT, [1]]
    with player_of(client) as player:
        send(player, INIT)
        for message in [*map(msgpack.packb, events), b"\xc1", b"\x91" * 900 + b"\x00", "text"]:
            player.send(message)
            assert "log" not in receive_until(player, "error")["content"]
        assert receive_until(player, "chunk_stats")["event_id"] is None


@pytest.mark.parametrize("options", [{"additional_headers": {}}, {"origin": "https://other.example"}])
def test_it_needs_the_key_and_refuses_other_sites(client, options):
    with pytest.raises(InvalidStatus, match="403"), player_of(client, **options):
        pass


def test_worlds_past_the_limit_are_refused_until_one_is_closed(client):
    until(lambda: client.metric("omni_worlds_open") == 0)
    with player_of(client) as one, player_of(client) as two, player_of(client) as three:
        for player in (one, two):
            send(player, INIT | {"realtime_output_pacing": True})
            next_chunk(player)
        send(three, INIT)
        assert "All 2 of this server's worlds" in receive(three)["content"]
        with pytest.raises(ConnectionClosed, match="1008"):
            three.recv(60)
    until(lambda: client.metric("omni_worlds_open") == 0)


def reset(player):
    player.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    player.close_socket()


@pytest.mark.parametrize("leave", [lambda player: player.close(), reset, lambda player: player.send(bytes(2**20 + 1))])
@pytest.mark.parametrize("has_started", [False, True])
def test_however_a_client_leaves_its_world_is_closed(client, worlds, leave, has_started):
    with player_of(client) as player:
        send(player, INIT)
        until(lambda: worlds if has_started else client.metric("omni_worlds_open"))
        leave(player)
        until(lambda: worlds and worlds[0].closed and client.metric("omni_worlds_open") == 0, seconds=30)


def test_a_step_that_fails_closes_the_world_and_leaks_no_detail(client, monkeypatch):
    monkeypatch.setattr(World, "step", lambda *_: {}["private"])
    with player_of(client) as player:
        send(player, INIT)
        assert receive(player)["content"] == "The request failed. The server's log has the cause."
        with pytest.raises(ConnectionClosed, match="1011"):
            player.recv(60)


def test_idle_clients_and_a_shutdown_close_their_worlds(sim, worlds):
    with ExitStack() as later, serving(sim, limits=replace(LIMITS, world_idle_seconds=1)) as client:
        with player_of(client) as silent, player_of(client) as idle:
            send(idle, INIT | {"realtime_output_pacing": True, "condition_inputs": {"action_rows": ROWS[:1] * 80}})
            assert [next_chunk(idle)[1]["chunk_index"] for _ in range(10)][-1] == 9  # The script lasts 2.7 seconds.
            for player in (idle, silent):
                assert "world_idle_seconds" in receive_until(player, "error")["content"]
            until(lambda: worlds[0].closed)
        staying = later.enter_context(player_of(client, max_queue=None))
        send(staying, INIT | {"condition_inputs": {"action_rows": ROWS[:1] * 4000}})
        next_chunk(staying)
    assert worlds[1].closed


def test_a_client_that_does_not_read_loses_its_world(sim, worlds):
    with serving(sim, limits=replace(LIMITS, idle_seconds=1, world_idle_seconds=1000)) as client:
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", client.port))
        with player_of(client, sock=connection, max_queue=1) as player:
            send(player, INIT | {"size": "64x64", "num_inference_steps": 2})
            until(lambda: worlds and worlds[0].closed)


def test_a_whole_rollout_over_http_and_what_a_world_model_cannot_do(client, sim, tmp_path):
    actions = {"action_space": "normalized_unified_v1", "action": ROWS[:8], "domain_names": "camera_pose"}
    fields = {"prompt": "a kitchen", "size": "32x32", "seed": 3, "guidance_scale": 1, "action": actions}
    reply = client.post("/v1/videos/sync", json=fields)
    sim("a kitchen", height=32, width=32, seed=3, actions=actions, save_to=tmp_path / "own.mp4")
    assert np.array_equal(read_clip(io.BytesIO(reply.content)), read_clip(tmp_path / "own.mp4"))
    assert "at most 5" in client.post("/v1/videos/sync", json=fields | {"window_frames": 6}).text
    assert "/v1/realtime_video" in client.draw().text and client.get("/v1/models").ok


def test_models_that_take_no_live_actions_say_so(ours, folder_of, tmp_path):
    with serving(ours("mini")) as client, player_of(client) as player:
        assert "-m mini-world" in receive(player)["content"]
    with serving(Cosmos3WorldPipeline.from_pretrained(folder_of("sim-transfer"))) as client:
        with player_of(client) as player:
            assert "/v1/videos" in receive(player)["content"]
        control = write_clip(tmp_path / "depth.mp4", smooth_frames(5, 32, 32)).read_bytes()
        fields = {"prompt": "a street", "size": "32x32", "control_type": "depth"}
        reply = client.post("/v1/videos/sync", data=fields, files={"control_reference": control})
        assert read_clip(io.BytesIO(reply.content)).shape == (5, 32, 32, 3)
