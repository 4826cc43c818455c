"""Compiled steps and graph replay. Most tests trace for real but skip code generation, which takes half a minute."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch

import omni_kernels as kernels
from omni_pipelines import Cosmos3TransferPipeline, Cosmos3VideoPipeline, SeaCacheConfig
from tests.helpers.branches import TIMESTEP, make_branch
from tests.helpers.checkpoints import assert_close, assert_differs, seeded
from tests.helpers.graphs import counting_backend, record_graphs_on_the_cpu
from tests.helpers.media import smooth_frames
from tests.helpers.tripwires import host_reads

SMALL = {"height": 64, "width": 96, "num_inference_steps": 3, "output_type": "latent", "seed": 0}
pytestmark = pytest.mark.filterwarnings("error:A CUDA graph")


@pytest.fixture
def counting():
    return counting_backend()


@pytest.mark.parametrize("with_audio", [False, True])
def test_a_step_never_waits_for_the_device(ours, with_audio):
    with ExitStack() as watching:
        seen = []

        def watch(pipe, step, *_):
            if step == 0:
                seen.append(watching.enter_context(host_reads()))
            if step == 4:
                watching.close()

        arguments = SMALL | {"num_inference_steps": 5, "guidance_interval": (300, 1000), "callback_on_step_end": watch}
        ours("nano", Cosmos3VideoPipeline)(
            "a", "b", **arguments, num_frames=5, image=smooth_frames(1)[0], enable_sound=with_audio
        )
    assert seen == [[]]


def test_the_whole_full_hit_traces_without_a_break(pipe, counting):
    branches = [make_branch(), make_branch((3, 12))]
    expected = pipe.transformer(branches, TIMESTEP)
    actual = torch.compile(pipe.transformer, fullgraph=True, backend=counting)(branches, TIMESTEP)
    assert_close(actual[1][0], expected[1][0], 1e-5)
    assert len(counting.graphs) == 1


def test_one_graph_serves_every_layer_prompt_seed_step_and_size(ours, pipe, counting):
    pipe.compile(backend=counting)
    calls = [
        {"prompt": "a cube"},
        {"prompt": "a far longer prompt " * 90, "negative_prompt": "blurry", "seed": 5, "num_inference_steps": 2},
        {"prompt": ["a", "b c", "d"], "height": 48},
        {"prompt": "a cube", "step_cache": SeaCacheConfig(0.5), "num_inference_steps": 8},
    ]
    for call in calls:
        assert_close(pipe(**SMALL | call).images, ours("nano")(**SMALL | call).images, 1e-5)
    assert len(counting.graphs) == 1


def test_the_generated_code_gives_diffusers_numbers(pipe, stock):
    arguments = {"prompt": "a cube"} | {name: value for name, value in SMALL.items() if name != "seed"}
    actual = pipe.compile()(**arguments, seed=0, recipe="diffusers").images
    assert_close(actual, stock("nano")(**arguments, num_frames=1, generator=seeded()).video)


def test_a_replay_follows_new_prompts_threads_and_adapters(ours, pipe, counting, monkeypatch):
    log = record_graphs_on_the_cpu(monkeypatch)
    prompts = ["a cube", "a longer prompt about a sphere", "c", "d e f"]

    def check_on_threads():
        with ThreadPoolExecutor(4) as pool:
            for prompt, actual in zip(prompts, pool.map(lambda text: pipe(text, **SMALL).images, prompts), strict=True):
                assert_close(actual, ours("nano")(prompt, **SMALL).images, 1e-5)

    pipe.compile(backend=counting).disable_pass_sharing()
    check_on_threads()
    assert log == ["record"] + ["replay"] * 12
    pipe.enable_pass_sharing()
    check_on_threads()
    long = "more text than the buffer holds " * 90
    assert_close(pipe(long, **SMALL).images, ours("nano")(long, **SMALL).images, 1e-5)

    before = pipe("a cube", **SMALL).images
    pipe.transformer.add_adapter(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), "style")
    for weight in (1.0, 0.4):
        pipe.set_adapters("style", weight)
        replayed = pipe("a cube", **SMALL).images
        with mock.patch.object(pipe.transformer, "graph_runner", None):
            assert_close(replayed, pipe("a cube", **SMALL).images, 1e-5)
        assert_differs(replayed, before)
        before = replayed


def test_rows_that_need_the_hosts_numbers_say_so_and_are_never_recorded(pipe, counting, monkeypatch):
    log = record_graphs_on_the_cpu(monkeypatch)
    pipe.compile(backend=counting)("a cube", **SMALL | {"height": 1024, "width": 1024, "num_inference_steps": 2})
    assert not log
    assert [kernels.AttentionRows([tokens], None, torch.device("cpu")).eager for tokens in (9, 1024)] == [False, True]
    assert kernels.AttentionRows([9], None, torch.device("meta")).eager  # a device where Triton does not run
    assert kernels.PagedRows([kernels.PagedRow(0, 1, 1, [0])], 4, "cpu").eager
    assert not kernels.FixedRows(torch.zeros(1, 6), 1).eager


def test_graphs_without_a_gpu_say_so_and_change_nothing(ours, pipe):
    pipe.enable_cuda_graphs()
    with pytest.warns(UserWarning, match="`cuda_graphs` has no effect on cpu"):
        assert torch.equal(pipe("a", **SMALL).images, ours("nano")("a", **SMALL).images)
    with pytest.raises(ValueError, match=r"offload does not go with .*`cuda_graphs`"):
        pipe.enable_model_cpu_offload(device="cpu")


def test_what_compile_does_not_go_with(pipe, counting):
    import cache_dit

    pipe.compile(backend=counting)
    with pytest.raises(ValueError, match="offload does not go with `compile`"):
        pipe.enable_model_cpu_offload(device="cpu")
    with pytest.raises(ValueError, match="cache-dit runs the layers itself"):
        pipe("a", **SMALL, step_cache=cache_dit.DBCacheConfig(Fn_compute_blocks=1))
    controls = {
        "controls": dict.fromkeys(("depth", "seg"), smooth_frames(1)),
        "control_weights": {"depth": 1, "seg": 2},
    }
    with pytest.warns(UserWarning, match="`control_weights` are not compiled"):
        Cosmos3TransferPipeline.from_pipe(pipe)("a", "b", **SMALL, **controls)
