"""The native kernels behind the ops and the pipelines: when they run, their first-use check, and their threads."""

import subprocess
import sys
import threading
import warnings
from collections import Counter

import pytest
import torch

import omni_kernels as kernels
from omni_kernels import native
from omni_kernels.cpu.library import LIBRARY
from omni_kernels.dispatch import Op
from omni_pipelines import Cosmos3VideoPipeline, TextPipeline
from omni_pipelines.apps import cli
from tests.helpers.backends import use_torch_versions
from tests.helpers.checkpoints import assert_close, assert_differs, load
from tests.helpers.cpu_kernel_cases import stack_arguments

pytestmark = [
    pytest.mark.skipif(LIBRARY.functions is None, reason=f"Native kernels: {LIBRARY.description}."),
    pytest.mark.filterwarnings("error:The native"),
]
IMAGE = {"prompt": "a cube", "height": 64, "width": 96, "num_inference_steps": 2, "seed": 0, "output_type": "pt"}


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of the C functions."""
    counts, call = Counter(), native._call
    monkeypatch.setattr(native, "_call", lambda name, *arguments: counts.update([name]) or call(name, *arguments))
    monkeypatch.setattr(kernels.precision, "_HAS_AMX", False)
    return counts


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_a_video_comes_from_the_native_kernels_and_equals_torchs(ours, family, calls, monkeypatch):
    arguments = IMAGE | {"num_frames": 5, "negative_prompt": "no"}
    actual = ours(family, Cosmos3VideoPipeline)(**arguments).frames
    names = ("linear", "attention", "rms_norm", "norm_rope", "decoder_layers", "convolution")
    assert calls.keys() == {f"omni_{name}" for name in names}
    use_torch_versions(monkeypatch)
    calls.clear()
    assert_close(actual, ours(family, Cosmos3VideoPipeline)(**arguments).frames, 1e-5)
    assert not calls


def test_a_decoded_token_takes_one_call_for_all_layers(calls):
    llm = TextPipeline.from_pretrained("mini-text")
    llm("a red cube", max_new_tokens=8)  # The checks of first use run the ops one by one.
    calls.clear()
    llm("a blue cone", max_new_tokens=8)
    assert calls["omni_decoder_layers"] == calls["omni_rms_norm"] > 0
    assert not calls["omni_attention"]


@pytest.mark.parametrize("name", ["", "mlp", "mlp_norm", "mlp.gate_proj", "self_attn.norm_rope", "self_attn.o_proj"])
def test_a_hook_that_is_added_between_calls_is_run(pipe, name):
    plain, seen = pipe(**IMAGE).images, []
    pipe.transformer.gen_layers[1].get_submodule(name).register_forward_hook(lambda *_: seen.append(name))
    assert_close(pipe(**IMAGE).images, plain, 1e-5)
    assert len(seen) == 2


def test_a_hook_on_all_modules_is_run(pipe):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        pipe(**IMAGE)
    assert pipe.transformer.gen_layers[1].mlp.gate_proj in seen


def test_weights_are_read_where_they_lie_so_an_edit_shows_at_once(folder_of, monkeypatch):
    pipe = load(folder_of("nano"))
    before = pipe(**IMAGE).images
    pipe.transformer.gen_layers[0].mlp.up_proj.weight.data.mul_(3)
    after = pipe(**IMAGE).images
    assert_differs(after, before)
    use_torch_versions(monkeypatch)
    assert_close(after, pipe(**IMAGE).images, 1e-5)


def test_gradients_autocast_and_amx_stay_with_torch(calls, monkeypatch):
    x, weight = torch.randn(20, 8), torch.randn(4, 8, requires_grad=True)
    kernels.linear(x, weight).sum().backward()
    assert_close(weight.grad, x.sum(0).expand(4, -1))
    with torch.autocast("cpu"):
        assert kernels.linear(x, weight.detach()).dtype == torch.bfloat16
    monkeypatch.setattr(kernels.precision, "_HAS_AMX", True)
    kernels.linear(x.bfloat16(), weight.detach().bfloat16())
    assert not calls
    kernels.linear(x[:1].bfloat16(), weight.detach().bfloat16())
    assert calls


def test_few_rows_do_not_vouch_for_the_kernel_of_many():
    op = Op(lambda x: 2 * x, triton=False, native=True)
    op.native_version = lambda x: 2 * x + (len(x) > 12)
    op(torch.randn(3, 4))
    assert op.checked
    x = torch.randn(13, 4)
    with pytest.warns(UserWarning, match="The native <lambda> failed its check"):
        assert torch.equal(op(x), 2 * x)
    assert op.backend(x.device) == "torch"


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_check_of_the_stack_leaves_the_right_kv_in_the_pages(is_broken):
    arguments, stored = stack_arguments(torch.float32, 2, is_paged=True)
    expected = kernels.fused_layers.torch_version(*arguments, False)
    expected_stored = stored.clone()
    op = Op(kernels.fused_layers.torch_version, triton=False, native=True, sample=kernels.fused_layers.sample)
    if is_broken:
        op.native_version = lambda x, *rest: native.fused_layers(2 * x, *rest)
    with warnings.catch_warnings(action="ignore"):
        assert_close(op(*arguments, False), expected, 1e-5)
    assert_close(stored, expected_stored, 1e-5)
    assert op.uses_native != is_broken


def test_another_python_thread_runs_during_a_kernel():
    """It sees an output that is partly written, which it could not if the call held the GIL."""
    x, weight, out = torch.ones(4096, 1024), torch.ones(1024, 1024), torch.zeros(4096, 1024)
    first_column, seen = out.numpy()[:, 0], set()
    arguments = ("omni_linear", native._matrix(x), native._linear(x, weight), None, False, native._matrix(out))
    for _ in range(20):
        out.zero_()
        worker = threading.Thread(target=native._call, args=arguments)
        worker.start()
        while worker.is_alive():
            seen.add((bool(first_column[0]), bool(first_column[-1])))
        if (True, False) in seen:
            break
    assert (True, False) in seen


def test_it_shares_torchs_threads_obeys_their_number_and_works_in_a_forked_worker():
    program = """
import os, torch
from omni_kernels import native

def threads():
    return len(os.listdir("/proc/self/task"))

torch.set_num_threads(1)
x = torch.randn(512, 512)
before = threads()
expected = native.linear(x, x)
assert threads() == before
torch.set_num_threads(3)
resized = threads()
native.linear(x, x)
assert threads() == resized + 2, "The kernel starts the team."
torch.randn(2**22).exp()
assert threads() == resized + 2, "torch finds the same team."
loader = torch.utils.data.DataLoader([x], None, num_workers=1, collate_fn=lambda x: native.linear(x, x), timeout=60)
assert torch.equal(next(iter(loader)), expected)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


def test_info_names_the_variant_and_each_ops_backend(capsys):
    assert cli.main(["info", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert f"native CPU kernels: {LIBRARY.description}" in lines
    assert {"  linear: native", "  fused_layers: native", "  grouped_linear: torch"} <= set(lines)


@pytest.mark.parametrize("full_precision_steps", [0, 1])
def test_whole_layers_follow_the_int8_policy(folder_of, full_precision_steps, monkeypatch):
    pipe, arguments = load(folder_of("nano"), quantize="int8-dynamic"), IMAGE | {"num_inference_steps": 4}
    pipe.transformer.full_precision_steps = full_precision_steps
    whole = pipe(**arguments).images
    monkeypatch.setattr(kernels.fused_layers, "uses_native", False)
    assert torch.equal(whole, pipe(**arguments).images)


def test_torchaos_weights_stay_out_of_the_compiled_native_ops(folder_of):
    pipe = load(folder_of("nano"), quantize="int8")
    expected = pipe(**IMAGE).images
    assert_close(pipe.compile(backend="aot_eager")(**IMAGE).images, expected, 1e-5)


@pytest.mark.parametrize(("name", "weight"), [("input_norm", "weight"), ("self_attn.norm_rope", "q_weight")])
def test_a_parametrized_norm_is_not_skipped(pipe, name, weight, monkeypatch):
    module = pipe.transformer.gen_layers[0].get_submodule(name)
    torch.nn.utils.parametrize.register_parametrization(module, weight, torch.nn.Softplus())
    actual = pipe(**IMAGE).images
    use_torch_versions(monkeypatch)
    assert_close(actual, pipe(**IMAGE).images, 1e-5)


def test_int8_layers_with_biases_stay_native_after_a_change_of_dtype(llm_folder, calls):
    llm = TextPipeline.from_pretrained(llm_folder("qwen2"), quantize="int8-dynamic").to(torch.bfloat16)
    llm([[5, 6, 7]], max_new_tokens=2)
    assert calls["omni_decoder_layers"]
