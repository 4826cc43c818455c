"""Runs the Triton kernels: on a GPU by `make gpu`, and in Triton's interpreter by test_triton.py."""

import os

import pytest
import torch

import omni_kernels as kernels
from omni_kernels.attention import DENSE_MIN_TOKENS
from omni_kernels.attention_triton import ragged_attention
from omni_pipelines import Cosmos3ImagePipeline, TextPipeline
from tests.checkpoints import assert_close, seeded
from tests.kernels.cases import assert_same, cases, naive_attention
from tests.llms import greedy, write_llm

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])  # the interpreter has no bfloat16

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:A CUDA graph")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", kernels.OPS, ids=lambda op: op.name)
def test_triton_version_matches_torch(op, dtype):
    for other, arguments in cases(dtype, DEVICE):
        if other is op:
            assert_same(op.triton_version(*arguments), op.torch_version(*arguments), dtype)


def test_both_routes_of_a_large_attention():
    q, k, v, *stored = torch.randn(5, DENSE_MIN_TOKENS, 1, 16, device=DEVICE).half()
    rows = kernels.AttentionRows([DENSE_MIN_TOKENS], [(5, 70)], DEVICE)
    expected = naive_attention(*(x.double() for x in (q, k, v, *stored)), rows, False)
    for route in (kernels.attention.triton_version, ragged_attention):
        assert_same(route(q, k, v, *stored, rows, False), expected, torch.float16)


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_whole_model_matches_diffusers_on_the_cpu(ours, stock, family):
    arguments = {"prompt": "a cube", "height": 48, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
    arguments |= {"use_system_prompt": False, "add_resolution_template": False}
    actual = ours(family).to(DEVICE)(**arguments, seed=0, recipe="diffusers").images
    assert_close(actual, stock(family)(**arguments, num_frames=1, generator=seeded()).video)
    assert kernels.attention.checked and all(op.backend(DEVICE) == "triton" for op in kernels.OPS)


def test_the_text_engine_matches_transformers(tmp_path):
    folder, prompts = write_llm(tmp_path, "qwen3"), [list(range(40)), [5]]
    llm = TextPipeline.from_pretrained(folder, device_map=DEVICE, max_batch_tokens=24)
    assert llm(prompts, max_new_tokens=3).token_ids == [greedy(folder, prompt, 3) for prompt in prompts]
    assert len(kernels.paged_attention.checked) == 2  # prefill and decode


def test_compiled_and_replayed_passes_use_the_triton_kernels(ours, folder_of, tmp_path):
    """On a GPU these are real graphs, and any that fails its check is an error."""
    pipe, traced = Cosmos3ImagePipeline.from_pretrained(folder_of("nano"), device_map=DEVICE), []
    pipe.compile(**{"backend": lambda graph, _: traced.append(graph.code) or graph} if INTERPRETED else {})
    for prompt in ("a cube", "a longer prompt"):
        arguments = {"prompt": prompt, "height": 48, "width": 32, "num_inference_steps": 1, "output_type": "latent"}
        arguments |= {"add_resolution_template": False}
        assert_close(pipe(**arguments, seed=0).images, ours("nano").to(DEVICE)(**arguments, seed=0).images)
    for name in ("rms_norm", "qk_norm_rope", "attention", "add_rms_norm", "gated_silu") if INTERPRETED else ():
        assert [f"omni.{name}" in code for code in traced] == [True]
    folder, prompts = write_llm(tmp_path, "qwen3"), [[4, 9], [5], [7]]
    llm = TextPipeline.from_pretrained(folder, device_map=DEVICE).compile()
    assert llm(prompts, max_new_tokens=3).token_ids == [greedy(folder, prompt, 3) for prompt in prompts]


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_a_full_hit_never_waits_for_the_gpu(ours):
    from tests.test_text_cache import make_branch

    model, branch, timestep = ours("nano").to(DEVICE).transformer, make_branch(device=DEVICE), torch.ones(1).cuda()
    model([branch], timestep)
    torch.cuda.set_sync_debug_mode("error")
    try:
        ((velocity,),) = model([branch], timestep)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert velocity.isfinite().all()
