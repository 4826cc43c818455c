"""OpenPI's websocket: its replies, faulty observations, and robots that do not wait for their answers."""

import threading
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from omni_pipelines import Cosmos3ActionPipeline
from omni_pipelines.apps.server.robot_messages import unpack
from omni_pipelines.spec.recipes import DROID_POLICY
from tests.helpers.checkpoints import assert_close
from tests.helpers.media import smooth_frames
from tests.helpers.serving import serving, until

OBSERVATION = {
    "prompt": "Open the drawer",
    "observation/image": np.zeros((32, 32, 3), np.uint8),
    "observation/joint_position": np.zeros(7),
    "observation/gripper_position": np.float32(0),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*(videos|Sora|negative_prompt.json|is not made for)")
FRAMES = smooth_frames(9)


@pytest.fixture(scope="module")
def client(ours):
    with serving(ours("nano")) as running:
        yield running


def robot_of(client):
    return connect(f"ws://127.0.0.1:{client.port}/v1/realtime/robot/openpi", proxy=None, close_timeout=1)


def send_ahead(robot):
    for _ in range(5):
        robot.send(msgpack_numpy.packb(OBSERVATION))


def flood(robot):
    for _ in range(65):
        robot.send(msgpack.packb({}))
    with pytest.raises(ConnectionClosed, match="sent ahead"):
        robot.recv(60)


def test_what_openpis_client_packs_is_read_back():
    sent = {"rows": np.arange(6, dtype=">i2").reshape(2, 3), "flag": np.bool_(True), "lists": [[1.5], [2]]}
    read = unpack(msgpack_numpy.packb(sent))
    assert read["rows"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (read["flag"], read["lists"]) == (True, [[1.5], [2]])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"prompt": None}, "needs `prompt`"),
        ({"prompt": " "}, "needs `prompt`"),
        ({"prompt": {b"__npgeneric__": True, b"dtype": "<U99999999", b"data": 1}}, "another type"),
        ({"seed": {b"__npgeneric__": True, b"dtype": "f8," * 10**5, b"data": 1}}, "only arrays of"),
        ({"seed": msgpack.ExtType(1, b"")}, "extension types"),
        ({"observation/joint_position": ["x" * 2**16, *[0] * 4000]}, "as an array of numbers"),
        ({"observation/joint_position": np.zeros(2**21, np.uint8)}, "the limit is 65,536"),
        ({"extra": [[{}] * 4000] * 500}, "too many values"),
    ],
)
def test_a_faulty_observation_is_refused_in_little_memory(client, changes, named):
    message = msgpack_numpy.packb(OBSERVATION | changes)
    with robot_of(client) as robot:
        robot.recv(60)
        tracemalloc.start()
        try:
            robot.send(message)
            reply = msgpack.unpackb(robot.recv(120))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert named in reply["message"]
    assert peak_bytes < 2**26


@pytest.mark.parametrize("go_on", [send_ahead, flood])
def test_a_robot_that_leaves_with_messages_waiting_cancels_its_work(client, ours, go_on):
    started, may_go_on, passes = threading.Event(), threading.Event(), []

    def hold(*_):
        passes.append(1)
        started.set()
        may_go_on.wait(60)

    with ours("nano").transformer.register_forward_pre_hook(hold):
        with robot_of(client) as robot:
            robot.recv(60)
            robot.send(msgpack_numpy.packb(OBSERVATION))
            assert started.wait(60)
            go_on(robot)
        assert client.metric("omni_calls_running") == 1
        may_go_on.set()
        until(lambda: client.metric("omni_requests_admitted") == 0)
    assert len(passes) == 1


def test_robots_in_both_reply_formats(client, ours):
    nano = ours("nano")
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
