"""`omni serve` plans its memory for what its limits allow."""

import json
from types import SimpleNamespace

import pytest
import torch

from benchmarks import configs
from omni_models.runtime import memory
from omni_pipelines import ServerLimits
from omni_pipelines.apps.cli.placement import LoadingFlags
from omni_pipelines.apps.cli.server_memory import MemoryPlan
from tests.helpers.serving import serving

ON_THE_CPU = LoadingFlags(device="cpu")


@pytest.fixture
def set_free(monkeypatch):
    # The sizes below are for a CPU with bfloat16. On others the VAE runs in float32, and needs more.
    monkeypatch.setattr("omni_pipelines.cosmos3.demand.is_emulated", lambda *_: False)
    return lambda gib: monkeypatch.setattr(memory, "free_bytes", lambda _: int(gib * 2**30))


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    """The published configs, without weights."""
    folder = tmp_path_factory.mktemp("nano")
    for part, config in (("transformer", configs.NANO), ("vae", configs.VAE)):
        (folder / part).mkdir()
        (folder / part / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    ("gib", "limits", "streams", "fits_the_limits"),
    [
        (78, {}, False, True),
        (48, {}, False, True),  # The largest video streams layers, and chat keeps its text tower.
        (38, {}, True, True),
        (38, {"max_frames": 17, "max_pixels": 512 * 512}, False, True),
        (16, {}, True, False),
    ],
)
def test_the_text_tower_is_streamed_if_the_usual_sizes_need_it(
    nano, set_free, capsys, gib, limits, streams, fits_the_limits
):
    set_free(gib)
    options = MemoryPlan(ON_THE_CPU, nano, ServerLimits(**limits)).load_options()
    assert options["low_memory"] == streams
    assert ("would get an error" not in capsys.readouterr().err) == fits_the_limits


def test_raised_limits_that_cannot_fit_are_refused(nano, set_free):
    set_free(48)
    with pytest.raises(MemoryError, match="lower --max-frames"):
        MemoryPlan(ON_THE_CPU, nano, ServerLimits(max_frames=2001)).load_options()


def test_the_limits_never_cost_precision(set_free):
    plan = MemoryPlan(ON_THE_CPU, "mini", ServerLimits())
    for gib in (1.5**power for power in range(10)):
        set_free(gib)
        assert "torch_dtype" not in plan.load_options()


def test_on_a_cpu_a_request_that_would_not_fit_does_not_start(ours, set_free):
    set_free(0.01)
    plan = MemoryPlan(ON_THE_CPU, "mini", ServerLimits())
    with serving(ours("mini"), limits=plan.limits_for(ours("mini"))) as client:
        assert client.draw(size="32x32", num_inference_steps=1).ok
        refused = client.draw(size="512x512", n=4, num_inference_steps=1)
    assert refused.status_code == 400 and "max_media_tokens" in refused.text


def test_a_gpu_gets_no_such_limit():
    on_a_gpu = SimpleNamespace(device=torch.device("cuda"))
    assert MemoryPlan(ON_THE_CPU, "mini", ServerLimits()).limits_for(on_a_gpu) == ServerLimits()
