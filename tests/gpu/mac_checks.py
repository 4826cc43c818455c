"""What a Mac's GPU would refuse, as far as pretend CUDA can show it. Without Triton, this is a GPU on Windows too."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torchgen
import yaml

import omni_kernels as kernels
from omni_pipelines import Cosmos3ImagePipeline, Cosmos3WorldPipeline, SeaCacheConfig, TextPipeline
from tests.gpu import pretend_only
from tests.gpu.counts import logged
from tests.gpu.pipeline_checks import IMAGE, MODES, assert_same_output
from tests.gpu.text_checks import SAMPLED
from tests.gpu.world_checks import ROWS, SHORT
from tests.helpers.checkpoints import load
from tests.helpers.convrot import write_convrot

pytestmark = [pretend_only, pytest.mark.filterwarnings("ignore:.*(is not made for|take effect)")]


@pytest.fixture(scope="module")
def operators_of_mps():
    """By torch's own table: those with a kernel for MPS, or with one that is written in other operators."""
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = {entry["func"].partition("(")[0]: entry for entry in yaml.load(table.read_bytes(), yaml.CSafeLoader)}
    backends = defaultdict(str)
    for name, entry in entries.items():
        dispatch = entries[entry.get("structured_delegate", name)].get("dispatch", ["Composite"])
        backends[name.partition(".")[0]] += " ".join(dispatch)
    return {name for name, listed in backends.items() if "MPS" in listed or "Composite" in listed}


@pytest.fixture(autouse=True)
def like_a_mac(monkeypatch, operators_of_mps):
    from tests.pretend_cuda import operators

    check = operators._check_devices_and_waits

    def refuse_float64(name, args, kwargs, tensors, target):
        dtypes = [x.dtype for x in tensors if x.is_cuda or x.ndim]  # A Python number arrives as a float64 on the CPU.
        assert torch.float64 not in [*dtypes, kwargs.get("dtype")], f"{name} needs float64 on the device."
        check(name, args, kwargs, tensors, target)

    monkeypatch.setattr(operators, "_check_devices_and_waits", refuse_float64)
    for op in kernels.TRITON_OPS:
        monkeypatch.setattr(op, "triton_device_type", None)
    with logged() as launches:
        yield
    assert launches.keys() - operators_of_mps == set()


def test_the_check_can_fail(operators_of_mps):
    with pytest.raises(AssertionError, match="needs float64"):
        torch.ones(2, device="cuda").double()
    assert "cudnn_convolution" not in operators_of_mps


@pytest.mark.parametrize("mode", MODES)
def test_every_mode(ours, folder_of, mode):
    kind, arguments = MODES[mode]
    actual = load(folder_of("hearing-nano"), kind, device_map="cuda")(**arguments)
    assert_same_output(actual, ours("hearing-nano", kind)(**arguments))


def test_edge_with_a_step_cache(ours, folder_of):
    arguments = IMAGE | {"step_cache": SeaCacheConfig(threshold=9, retention_steps=1), "num_inference_steps": 5}
    actual = load(folder_of("edge"), device_map="cuda")(**arguments)
    assert_same_output(actual, ours("edge", Cosmos3ImagePipeline)(**arguments))


def test_convrot(folder):
    write_convrot(folder, 4)
    assert_same_output(load(folder, device_map="cuda")(**IMAGE), load(folder)(**IMAGE))


def test_a_world(ours, folder_of):
    actual = load(folder_of("bimanual"), Cosmos3WorldPipeline, device_map="cuda")(**SHORT, actions=ROWS[:16])
    assert_same_output(actual, ours("bimanual", Cosmos3WorldPipeline)(**SHORT, actions=ROWS[:16]))


def test_sampled_text(llm_folder):
    llms = (TextPipeline.from_pretrained(llm_folder("qwen3"), device_map=device) for device in ("cuda", "cpu"))
    actual, expected = (llm([[1, 2, 3]], max_new_tokens=4, seed=0, logprobs=2, **SAMPLED).token_ids for llm in llms)
    assert actual == expected
