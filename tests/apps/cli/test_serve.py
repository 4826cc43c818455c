"""`omni serve`."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_pipelines.apps.cli import main
from tests.helpers.checkpoints import edit_json
from tests.helpers.processes import status_of
from tests.helpers.serving import served_by_the_command, until

SMALL = {"size": "32x32", "num_inference_steps": 2}
SHORT_VIDEO = SMALL | {"prompt": "a cube", "num_frames": 5}
ENDLESS = {"size": "256x256", "num_inference_steps": 10_000}


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `omni serve` up to the point where it would listen. Returns its complaint, or None if it got there."""
    monkeypatch.delenv("OMNI_API_KEY", raising=False)

    def run(*flags):
        with mock.patch("socket.socket.bind"), mock.patch("omni_pipelines.apps.server.running.Server") as server:
            main(["serve", *map(str, flags)])
        return None if server.called else capsys.readouterr().err

    return run


def test_an_open_address_needs_a_key_or_a_gateway(command, monkeypatch):
    for host in ("::", "", "gpu-box"):
        assert "Pass --api-key, or --no-auth" in command("--host", host)
    assert "cannot go with --api-key" in command("--api-key", "carol", "--no-auth")
    assert command("--host", "0.0.0.0", "--no-auth") is None
    monkeypatch.setenv("OMNI_API_KEY", " ")
    assert "OMNI_API_KEY is empty" in command("--host", "0.0.0.0")


@pytest.mark.filterwarnings("ignore:This checkpoint asks for")
def test_a_checkpoint_is_not_opened_to_others_without_its_guardrail(command, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("nano"), tmp_path / "guarded")
    edit_json(folder / "model_index.json", enable_safety_checker=True)
    for opening in (["--host", "0.0.0.0", "--api-key", "carol"], ["--allow-host", "cosmos.example.com"]):
        assert "--no-safety-checker" in command("-m", folder, *opening)
    assert command("-m", folder, "--host", "0.0.0.0", "--api-key", "carol", "--no-safety-checker") is None
    assert command("-m", folder) is None


def test_the_command_passes_its_flags_on_and_logs_no_key():
    flags = ["--allow-host", "cosmos.example.com", "--allow-origin", "https://app.example.com", "--log-level", "debug"]
    with served_by_the_command(*flags, environment={"OMNI_API_KEY": "carol-key dave-key"}) as (client, process):
        for key, status in (("carol-key", 200), ("dave-key", 200), ("eve-key", 401)):
            headers = {"Authorization": f"Bearer {key}", "Host": "cosmos.example.com"}
            reply = client.get("/v1/models", headers=headers | {"Origin": "https://app.example.com"})
            assert reply.status_code == status
            assert reply.headers["Access-Control-Allow-Origin"] == "https://app.example.com"
        url, headers = f"ws://127.0.0.1:{client.port}/", {"Authorization": "Api-Key dave-key"}
        with connect(url, additional_headers=headers, proxy=None) as robot:
            assert robot.recv(60)
        with pytest.raises(InvalidStatus, match="403"), connect(url, proxy=None):
            pass
        assert "ended with invalid_api_key" in process.said() and "-key" not in process.said()


def test_the_command_ends_cleanly_and_logs_no_prompt(tmp_path):
    flags = ("--grace-seconds", 0.5, "--max-steps", 10_000)
    with served_by_the_command(*flags, environment={"TMPDIR": str(tmp_path)}) as (client, process):
        assert client.draw(**SMALL, prompt="a private cube").ok
        client.post("/v1/videos", json=SHORT_VIDEO | ENDLESS)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(client.draw, **ENDLESS)
            until(lambda: client.metric("omni_calls_running") == 2)
            os.kill(process.pid, signal.SIGTERM)
            assert running.result().json()["error"]["code"] == "shutting_down"
        assert status_of(process) in (0, -signal.SIGTERM)
        assert "For chat, add --llm" in process.said()  # mini's reasoner is untrained.
        assert "private" not in process.said() and "Traceback" not in process.said()
    assert not list(tmp_path.glob("omni-request-*"))
