"""Real gloo processes on loopback, against one process."""

import socket
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from torch.distributed import TCPStore

from omni_pipelines import Cosmos3ImagePipeline, Parallelism
from omni_pipelines.apps.cli import main
from tests.helpers.processes import running, status_of

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def run_ranks(count, *command):
    """As torchrun does it, except that its store would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": LOOPBACK}
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(*command, environment=shared | {"RANK": str(n)})) for n in range(count)
        ]
        statuses, outputs = list(map(status_of, processes)), [process.said() for process in processes]
    assert statuses == [0] * count, "\n".join(output[-3000:] for output in outputs)
    return outputs


@pytest.mark.parametrize("count", [2, 4])
def test_every_plan_equals_one_process(folder_of, count):
    run_ranks(count, "tests.helpers.ranks", "agree", folder_of("nano"))


def test_ranks_that_disagree_stop_fail_or_die(folder_of):
    run_ranks(2, "tests.helpers.ranks", "faults", folder_of("nano"))


def test_the_command_shares_the_call_and_writes_one_file(tmp_path):
    command = ["generate", "a red cube", "--steps", "3", "--seed", "1", "-o"]
    outputs = run_ranks(2, "omni_pipelines.apps.cli", *command, tmp_path / "shared.png", "--shard-weights")
    assert ["Wrote" in output for output in outputs] == [True, False]
    assert main([*command, str(tmp_path / "alone.png")]) == 0
    alone, shared = (np.asarray(Image.open(path), int) for path in sorted(tmp_path.iterdir()))
    assert abs(alone - shared).max() <= 1


def test_without_torchrun(capsys):
    with pytest.raises(ValueError, match="torchrun"):
        Cosmos3ImagePipeline.from_pretrained("mini", parallel=Parallelism())
    assert main(["generate", "a", "--shard-weights"]) == 1 and "torchrun" in capsys.readouterr().err
