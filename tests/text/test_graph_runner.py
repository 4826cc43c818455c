"""Decode and refine batches from fixed buffers, compiled and replayed as graphs."""

import pytest
import torch

import omni_kernels as kernels
from omni_pipelines.text.graph_runner import DecodeGraphRunner
from tests.helpers.graphs import counting_backend, record_graphs_on_the_cpu
from tests.helpers.llms import force_suspensions, greedy, load_llm, poison_new_pages, random_ids

pytestmark = pytest.mark.filterwarnings("error:A CUDA graph")


@pytest.fixture
def counting():
    return counting_backend()


@pytest.mark.parametrize("stress", [False, True])
def test_replayed_decoding_equals_transformers_as_the_batch_shrinks(llm_folder, counting, monkeypatch, stress):
    """Rows that have ended leave the buffers to padding, while their pages go to others."""
    log, folder = record_graphs_on_the_cpu(monkeypatch), llm_folder("qwen3")
    poison_new_pages(monkeypatch)
    if stress:
        force_suspensions(monkeypatch, evict=False)
    llm = load_llm(folder, {"max_tokens": 256, "tokens_per_block": 8}, max_batch_size=4).compile(backend=counting)
    prompts, counts = random_ids(5, 31, 17, 40, 9, 1, 12), [4, 20, 9, 14, 3, 11, 6]
    expected = [greedy(folder, *pair) for pair in zip(prompts, counts, strict=True)]
    for _ in ("cold", "warm"):
        assert llm(prompts, each=[{"max_new_tokens": count} for count in counts]).token_ids == expected
    assert log.count("replay") > 2 * log.count("record") > 0
    assert len(counting.graphs) == 2  # several rows, and one


def test_padding_reads_and_writes_no_kv(llm_folder, monkeypatch):
    record_graphs_on_the_cpu(monkeypatch)
    llm = load_llm(llm_folder("dllm"), {"tokens_per_block": 32})
    llm([[1] * 100], max_new_tokens=1)
    pool, runner = llm._engine.scheduler.cache.pool, DecodeGraphRunner(llm.model, cuda_graphs=True, compiled=None)
    rows = [kernels.PagedRow(0, 4, 4, [page], 4) for page in (1, 2, 3, 0)]
    text = [(5 + position, (position,) * 3) for position in range(4)]
    full, _ = runner.run(pool, rows, [text] * 4)
    for layer in pool.layers:
        layer.fill_(torch.nan)
    fewer, starts = runner.run(pool, [*rows[:2], kernels.PagedRow(0, 3, 3, [3], 4)], [text, text, text[:3]])
    assert torch.equal(fewer[: starts[2]], full[: starts[2]]) and fewer.isfinite().all()
    for layer in pool.layers:
        assert layer.isfinite().all(0).flatten(2).all(2).sum(1).tolist()[:4] == [0, 4, 4, 3]


def test_replayed_diffusion_equals_eager_in_a_batch_of_every_mode(llm_folder, counting, monkeypatch):
    log, folder = record_graphs_on_the_cpu(monkeypatch), llm_folder("dllm")
    poison_new_pages(monkeypatch)
    each = [{"use_block_cache": n != 1, "max_new_tokens": 20 + 9 * n, "threshold": 0.5} for n in range(3)]
    prompts = random_ids(7, 32, 45)
    actual = load_llm(folder).compile(backend=counting)(prompts, each=each)
    assert actual.token_ids == load_llm(folder)(prompts, each=each).token_ids and "replay" in log
    on_v1 = load_llm(folder, {"use_kv_cache_manager_v2": False}).compile(backend=counting)
    assert on_v1(prompts, each=each).token_ids == actual.token_ids
