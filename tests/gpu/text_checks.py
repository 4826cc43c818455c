"""The text engine on CUDA, against transformers or the same call on the CPU."""

import pytest
import torch

import omni_kernels as kernels
from omni_pipelines import KVCacheConfig, TextPipeline
from tests.gpu import IS_PRETEND, pretend_only
from tests.gpu.counts import logged
from tests.gpu.formats import DYNAMIC_KINDS
from tests.helpers.checkpoints import assert_close
from tests.helpers.llms import greedy
from tests.helpers.seeing import chat_about, noise_picture

pytestmark = pytest.mark.filterwarnings("error:The Triton", "error:A CUDA graph", "error:`cuda_graphs`")

SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}


def on_gpu(folder, **options):
    """The engine first measures a pass of `max_batch_tokens`, which Triton's interpreter needs to be small."""
    return TextPipeline.from_pretrained(folder, **{"device_map": "cuda", "max_batch_tokens": 32} | options)


@pytest.mark.parametrize(("family", "cuda_graphs"), [("qwen3", False), ("qwen2", True), ("llama", True)])
def test_greedy_text_matches_transformers(llm_folder, family, cuda_graphs):
    folder, prompts = llm_folder(family), [list(range(40)), [5], [7, 9]]
    device = f"cuda:{torch.cuda.device_count() - 1}"
    llm = on_gpu(folder, device_map=device, cuda_graphs=cuda_graphs)
    with logged() as launches:
        assert llm(prompts, max_new_tokens=4).token_ids == [greedy(folder, prompt, 4) for prompt in prompts]
    assert kernels.paged_attention.checked
    assert bool(launches["graph"]) == cuda_graphs or not IS_PRETEND


def test_a_long_context_is_split_between_blocks(llm_folder):
    folder, prompt = llm_folder("qwen3"), list(range(260))
    with logged() as launches:
        result = on_gpu(folder)([prompt], max_new_tokens=3)
    assert result.token_ids == [greedy(folder, prompt, 3)]
    assert launches["merge_splits_kernel"] or not IS_PRETEND


@pytest.mark.parametrize("quantize", DYNAMIC_KINDS)
def test_dynamic_matmuls_with_biases_and_graphs(llm_folder, quantize):
    folder, prompts, settings = llm_folder("qwen2"), [list(range(40))], {"max_new_tokens": 3}
    llm = on_gpu(folder, quantize=quantize, cuda_graphs=True)
    with logged() as launches:
        (ids,) = llm(prompts, **settings).token_ids
    assert ids == on_gpu(folder, quantize=quantize)(prompts, **settings).token_ids[0]
    assert launches["graph"] or not IS_PRETEND
    assert kernels.scaled_linear.backend(llm.model.device) == "triton"
    assert_close(llm.embed(prompts), TextPipeline.from_pretrained(folder).embed(prompts), 0.2)


@pytest.mark.parametrize("quantize", DYNAMIC_KINDS)
def test_a_hybrid_model_with_dynamic_matmuls(llm_folder, quantize):
    folder, prompts = llm_folder("qwen3.5"), [list(range(20)), list(range(3, 23)), [4, 5, 6]]
    exact = TextPipeline.from_pretrained(folder).embed(prompts)
    tolerance = 0.15 if quantize == "int8-dynamic" else 0.4  # Random recurrent layers amplify the rounding.
    assert_close(on_gpu(folder, quantize=quantize).embed(prompts), exact, tolerance)


@pretend_only
def test_a_hybrid_models_decode_step_has_one_launch_for_each_recurrent_op(llm_folder):
    folder, prompts = llm_folder("qwen3.5"), [list(range(20)), [5, 6]]
    llm = on_gpu(folder, cuda_graphs=False)
    assert llm(prompts, max_new_tokens=3).token_ids == [greedy(folder, prompt, 3) for prompt in prompts]
    with logged() as launches:
        llm([[7]], max_new_tokens=2, ignore_eos=True)
    assert launches["causal_conv_kernel"] == launches["delta_step_kernel"] == 2 * 3  # steps × layers


def test_block_diffusion(llm_folder):
    folder, settings = llm_folder("dllm"), {"max_new_tokens": 12, "threshold": 0.3}
    llm = on_gpu(folder, cuda_graphs=True)
    expected = TextPipeline.from_pretrained(folder)([[3, 4, 5]], **settings)
    assert llm([[3, 4, 5]], **settings).token_ids == expected.token_ids


@pretend_only
@pytest.mark.parametrize(
    ("family", "cuda_graphs"), [("qwen3", False), ("qwen3", True), ("qwen3-moe", False), ("qwen3.5", True)]
)
def test_a_sampled_token_costs_one_blocking_copy(llm_folder, family, cuda_graphs, record_property):
    folder, settings = llm_folder(family), SAMPLED | {"seed": 1, "max_new_tokens": 6}
    llm = on_gpu(folder, cuda_graphs=cuda_graphs)
    llm([[4, 9, 2]], **settings)  # This checks the kernels and records the graph.
    with logged("waits") as waits:
        result = llm([[8, 1, 3]], **settings)
    assert result.token_ids == TextPipeline.from_pretrained(folder)([[8, 1, 3]], **settings).token_ids
    copies = waits.pop("a copy to the host in runner.py:run_forward_pass")
    record_property("blocking copies for each token", copies / 6)
    assert copies == 6
    assert waits.total() == 1  # Once in a call, a sample of the weights shows whether the cached K/V still holds.


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_hybrid_model_takes_and_restores_snapshots_without_waiting(llm_folder, cuda_graphs):
    folder, prompts = llm_folder("qwen3.5"), [list(range(12)), list(range(20, 30)), [5]]
    config = KVCacheConfig(tokens_per_block=8, max_tokens=160)  # A pool that still grew would need new graphs.
    llm = on_gpu(folder, cuda_graphs=cuda_graphs, kv_cache_config=config)
    expected = [greedy(folder, prompt, 3) for prompt in prompts]
    for _ in range(2):  # These check the kernels and record the graphs.
        assert llm(prompts, max_new_tokens=3, cache_salt="warm-up").token_ids == expected
    for reused in ([0, 0, 0], [11, 9, 0]):
        with logged("waits") as waits, logged() as launches:
            result = llm(prompts, max_new_tokens=3)
        assert (result.token_ids, result.reused_tokens) == (expected, reused)
        if IS_PRETEND:
            assert waits.pop("a copy to the host in runner.py:run_forward_pass") <= 4
            assert waits.total() == 1 and bool(launches["graph"]) == cuda_graphs


def test_experts_replay_as_graphs(llm_folder):
    folder, prompts = llm_folder("qwen2-moe"), [list(range(20)), [5]]
    with logged() as launches:
        result = on_gpu(folder, cuda_graphs=True)(prompts, max_new_tokens=5)
    assert result.token_ids == [greedy(folder, prompt, 5) for prompt in prompts]
    assert kernels.grouped_linear.checked
    assert launches["graph"] >= 3 or not IS_PRETEND


@pytest.mark.parametrize("family", ["qwen2.5-vl", "qwen3-vl-moe"])
def test_images_schemas_and_embeddings(llm_folder, family):
    chat = chat_about(noise_picture(12, 16), [noise_picture(8, 8, seed) for seed in range(3)], "Well?")
    settings = {"json_schema": {"type": "string", "maxLength": 3}, "logprobs": 2, "max_new_tokens": 4}
    llm, on_cpu = on_gpu(llm_folder(family), cuda_graphs=True), TextPipeline.from_pretrained(llm_folder(family))
    actual, expected = llm(chat, **settings), on_cpu(chat, **settings)
    assert actual.token_ids == expected.token_ids
    assert actual.logprobs[0][-1].top == pytest.approx(expected.logprobs[0][-1].top, abs=1e-2)
    torch.testing.assert_close(llm.embed(chat), on_cpu.embed(chat), atol=1e-3, rtol=0)
