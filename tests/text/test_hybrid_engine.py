"""Hybrid models in the engine, against transformers: from snapshots, in every kind of pool and after faults."""

from functools import cache
from random import Random

import pytest
import torch
import torch.nn.functional as F

from omni_pipelines import TextPipeline
from omni_pipelines.kv.config import KVCacheConfig
from omni_pipelines.kv.state_pool import StatePool
from omni_pipelines.spec.errors import ArgumentError
from tests.helpers.audit import audit
from tests.helpers.graphs import counting_backend, record_graphs_on_the_cpu
from tests.helpers.llms import (
    HYBRIDS,
    SEEING_HYBRIDS,
    assert_logits_match,
    force_suspensions,
    load_llm,
    oracle_logits,
    poison_new_pages,
    random_ids,
    stock_llm,
)
from tests.helpers.seeing import chat_about, noise_picture, oracle_inputs

PAGE_BYTES = 2 * 8 * 2 * 32 * 4  # of eight tokens, in the one attention layer
STATE_BYTES = 3 * (3 * 136 + 6 * 16 * 12) * 4
SNAPSHOT_BYTES = 6 * PAGE_BYTES
SMALL_PAGES = {"tokens_per_block": 8}
GREEDY = {"max_new_tokens": 6, "ignore_eos": True, "logprobs": 20, "temperature": 0}


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    poison_new_pages(monkeypatch)
    allocate = StatePool._allocate
    monkeypatch.setattr(StatePool, "_allocate", lambda *arguments: allocate(*arguments).fill_(torch.nan))


@pytest.fixture
def folder(llm_folder):
    return llm_folder("qwen3.5")


@cache
def expected_logits(folder, ids):
    return oracle_logits(stock_llm(folder), {"input_ids": torch.tensor([ids])}, GREEDY["max_new_tokens"])


def reused(llm, prompts, **settings):
    """Checks each answer against transformers, and returns how many tokens each prompt reused."""
    output = llm(prompts, **GREEDY | settings)
    for prompt, steps in zip(prompts, output.logprobs, strict=True):
        ids = prompt if isinstance(prompt[0], int) else llm.encode(prompt)
        assert_logits_match(steps, expected_logits(llm.name_or_path, tuple(ids)))
    audit(llm._engine.scheduler.cache, [])
    return output.reused_tokens


def mixed_prompts():
    shared, *tails = random_ids(19, 1, 13, 51)
    return [shared + tail for tail in tails] + random_ids(1, 8, seed=1)


def count_tokens(llm):
    """The tokens of each forward pass from now on."""
    counts = []
    llm.model.embed_tokens.register_forward_pre_hook(lambda _, arguments: counts.append(len(arguments[0])))
    return counts


@pytest.mark.parametrize("family", HYBRIDS)
def test_logits_equal_transformers_cold_chunked_from_snapshots_and_suspended(llm_folder, family, monkeypatch):
    folder, prompts = llm_folder(family), mixed_prompts()
    llm = load_llm(folder, SMALL_PAGES)
    assert reused(llm, prompts) == [0] * 5
    assert reused(llm, prompts) == [19, 31, 69, 0, 0]
    reused(load_llm(folder, SMALL_PAGES, max_batch_tokens=11), prompts)
    force_suspensions(monkeypatch, evict=True)
    suspended = load_llm(folder, SMALL_PAGES)
    reused(suspended, prompts)
    assert suspended.kv_cache_stats.suspensions > 10


@pytest.mark.parametrize("family", SEEING_HYBRIDS)
def test_a_second_question_starts_after_the_image(llm_folder, family, monkeypatch):
    folder, image = llm_folder(family), noise_picture(30, 41)
    chats = [
        chat_about(image, "What is this?"),
        chat_about(image, "Where?"),
        chat_about(noise_picture(30, 41, 1), "Where?"),
    ]
    inputs = [oracle_inputs(folder, family, chat) for chat in chats]
    expected = [oracle_logits(stock_llm(folder), one, 6) for one in inputs]
    image_end = int(inputs[0]["mm_token_type_ids"][0].nonzero().max()) + 1

    def check(llm):
        outputs = [llm(chat, **GREEDY) for chat in chats]
        for output, logits in zip(outputs, expected, strict=True):
            assert_logits_match(output.logprobs[0], logits)
        return [output.reused_tokens[0] for output in outputs]

    assert check(load_llm(folder, SMALL_PAGES)) == [0, image_end, 0]
    force_suspensions(monkeypatch, evict=True)
    check(load_llm(folder, SMALL_PAGES, max_batch_tokens=13))


@pytest.mark.parametrize("length", [16, 17, 18])
def test_the_same_prompt_again_runs_only_its_last_token(folder, length):
    llm, prompts = load_llm(folder, SMALL_PAGES), random_ids(length)
    assert [reused(llm, prompts), reused(llm, prompts)] == [[0], [length - 1]]
    assert reused(llm, prompts, cache_salt="other") == [0]


def test_a_chat_goes_on_from_its_last_turn_when_the_template_drops_the_thought(folder):
    llm = load_llm(folder, SMALL_PAGES)
    llm.tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\nLet me see.{% endif %}"
    )
    first = [{"role": "user", "content": "What are two and two?"}]
    second = [*first, {"role": "assistant", "content": "Four."}, {"role": "user", "content": "And three?"}]
    turn_start = len(llm.encode(first, chat_template_kwargs={"add_generation_prompt": False})) + 1
    assert [reused(llm, [first]), reused(llm, [second])] == [[0], [turn_start]]


def test_the_second_prompt_with_a_prefix_saves_it_for_the_third(folder):
    llm, (shared, *tails) = load_llm(folder, SMALL_PAGES), random_ids(21, 9, 9, 9)
    assert [reused(llm, [shared + tail]) for tail in tails] == [[0], [0], [21]]


def test_one_call_computes_a_long_shared_prefix_once(folder):
    llm, (shared, one, other) = load_llm(folder, SMALL_PAGES), random_ids(130, 9, 9)
    counts = count_tokens(llm)
    assert reused(llm, [shared + one, shared + other, shared + other]) == [0, 130, 130]
    assert sum(counts) == 130 + 3 * (9 + 5)


def test_samples_of_one_prompt_share_its_prefill_and_get_their_solo_results(folder):
    prompts, settings = random_ids(140) * 3, {"max_new_tokens": 5, "temperature": 1.0, "seed": 4}
    output = load_llm(folder, SMALL_PAGES)(prompts, **settings)
    solo = load_llm(folder, {"use_kv_cache_manager_v2": False}, max_batch_size=1)(prompts, **settings)
    assert output.reused_tokens == [0, 139, 139] and solo.reused_tokens == [0, 0, 0]
    assert output.token_ids == solo.token_ids and output.token_ids[0] != output.token_ids[1]


@pytest.mark.parametrize("lower_tier", ["host", "disk"])
def test_with_a_lower_tier_no_token_is_computed_twice(folder, lower_tier, tmp_path, monkeypatch):
    tiers = {"host": {"host_cache_size": 2**20}, "disk": {"disk_cache_size": 2**20, "disk_cache_path": tmp_path}}
    llm, prompts = load_llm(folder, SMALL_PAGES | tiers[lower_tier]), random_ids(30, 12)
    force_suspensions(monkeypatch, evict=True)
    counts = count_tokens(llm)
    reused(llm, prompts)
    assert sum(counts) == 30 + 12 + 2 * 5 and llm.kv_cache_stats.suspensions > 5
    while llm._engine.scheduler.cache.evict(held=True):
        pass
    assert llm.kv_cache_stats.cached_pages == 0 and reused(llm, prompts) == [29, 11]


def test_snapshots_are_bounded_in_bytes(folder):
    prompts = random_ids(20, 20, 20)
    for limit, expected in [(3 * SNAPSHOT_BYTES - 1, 2), (0, 0)]:
        llm = load_llm(folder, SMALL_PAGES | {"max_snapshot_bytes": limit})
        reused(llm, prompts)
        assert llm.kv_cache_stats.snapshots == expected
        assert reused(llm, prompts[2:]) == [19 if expected else 0]


def test_states_and_pages_together_stay_within_the_quota(folder):
    quota = 5 * STATE_BYTES
    llm = load_llm(folder, SMALL_PAGES | {"max_gpu_total_bytes": quota})
    reused(llm, mixed_prompts())
    cache = llm._engine.scheduler.cache
    taken = sum(tensor.nbytes for tensor in (*cache.pool.layers, *cache.states.tensors))
    assert cache.num_slots == 2 and quota - PAGE_BYTES < taken <= quota


def test_a_quota_too_small_for_one_state_is_refused(folder):
    least = STATE_BYTES + PAGE_BYTES
    with pytest.raises(ArgumentError, match=f"needs {STATE_BYTES:,} for its recurrent state"):
        load_llm(folder, SMALL_PAGES | {"max_gpu_total_bytes": least - 1})([1, 2], **GREEDY)
    reused(load_llm(folder, SMALL_PAGES | {"max_gpu_total_bytes": least}), [[1, 2], [3]])


@pytest.mark.parametrize("strategy", ["fast_dllm_v2", "multi_bd"])
def test_a_strategy_that_runs_tokens_again_is_refused(folder, strategy):
    with pytest.raises(ArgumentError, match=strategy):
        load_llm(folder)([1, 2], decoding_strategy=strategy)


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_fails_halfway_leaves_no_half_advanced_state(folder, fault):
    llm, prompts = load_llm(folder, SMALL_PAGES), random_ids(20, 12)
    calls = []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == 4:
            raise fault

    llm.model.layers[1].register_forward_hook(fail_once)
    if fault is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            llm(prompts, **GREEDY)
    reused(llm, prompts)
    assert len(calls) > 8


def test_a_snapshot_in_bfloat16_gives_the_cold_result_exactly(folder):
    llm, prompts = load_llm(folder, SMALL_PAGES, dtype=torch.bfloat16), random_ids(30)
    cold, warm = (llm(prompts, **GREEDY) for _ in range(2))
    assert warm.reused_tokens == [29] and warm.logprobs == cold.logprobs


def test_embeddings_and_json(folder):
    llm, prompts = load_llm(folder, SMALL_PAGES, max_batch_tokens=16), random_ids(30, 3)
    last = [stock_llm(folder).model(torch.tensor([ids])).last_hidden_state[0, -1].detach() for ids in prompts]
    for _ in ("cold", "warm"):
        torch.testing.assert_close(llm.embed(prompts), F.normalize(torch.stack(last)), atol=1e-5, rtol=1e-4)
    assert llm.kv_cache_stats.reused_tokens == 29
    cold, warm = (llm("Answer me with one word, please.", json_schema={"enum": ["yes", "no"]}) for _ in range(2))
    assert cold.texts == warm.texts and cold.texts[0] in ('"yes"', '"no"') and warm.reused_tokens[0] > 0


@pytest.mark.filterwarnings("error:A CUDA graph")
@pytest.mark.parametrize("compiled", [False, True])
def test_recording_a_graph_advances_no_state(folder, compiled, monkeypatch):
    log = record_graphs_on_the_cpu(monkeypatch)
    llm = load_llm(folder, SMALL_PAGES, max_batch_size=3, cuda_graphs=True)
    if compiled:
        llm.compile(backend=counting_backend())
    for _ in ("cold", "warm"):
        reused(llm, mixed_prompts())
    assert log.count("replay") > 2 * log.count("record") > 0


@pytest.fixture(scope="module")
def solo(llm_folder):
    """Without reuse, chunks or neighbours."""
    llm = load_llm(llm_folder("qwen3.5"), {"use_kv_cache_manager_v2": False})
    return llm, cache(lambda prompt: llm(list(prompt), **GREEDY | {"max_new_tokens": 24}).logprobs[0])


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_gets_the_solo_results_and_leaves_a_clean_audit(solo, seed, tmp_path):
    rng, (source, solo_steps) = Random(seed), solo
    stem, *branches = random_ids(26, 1, 4, 14)
    prompts = [stem[:cut] + branch for cut in (9, 26) for branch in branches]
    config = SMALL_PAGES | rng.choice(
        [{"max_tokens": 104}, {"max_tokens": 144}, {"max_gpu_total_bytes": 7 * STATE_BYTES}]
    )
    config |= [
        {},
        {"host_cache_size": 20 * PAGE_BYTES},
        {"host_cache_size": 3 * PAGE_BYTES, "disk_cache_size": 40 * PAGE_BYTES, "disk_cache_path": tmp_path},
        {"use_kv_cache_manager_v2": False} if seed == 3 else {"enable_partial_reuse": False},
    ][seed % 4]
    sizes = {"max_batch_tokens": rng.choice([13, 64]), "max_batch_size": 5}
    llm = TextPipeline(source.model, source.tokenizer, kv_cache_config=KVCacheConfig(**config), **sizes)
    engine, requests = llm._engine, []

    while len(requests) < 20 or not all(request.finished for request in requests):
        if len(requests) < 20 and rng.random() < 0.4:
            settings = {"max_new_tokens": rng.randint(1, 24), "priority": rng.choice([10, 35, 90])}
            settings["cache_salt"] = rng.choice([None, None, "salt"])
            requests += llm._builder.texts([rng.choice(prompts)], GREEDY | settings, 0)
            engine._submit(requests[-1:])
        unfinished = [request for request in requests if not request.finished]
        if unfinished and rng.random() < 0.04:
            rng.choice(unfinished).finish_reason = "cancelled"
        if engine.scheduler and engine.scheduler.running and rng.random() < 0.05:
            engine.scheduler.suspend_youngest()
            engine.scheduler.cache.evict(held=True)
        engine._step()
        audit(engine.scheduler.cache, [request.block_table for request in requests if not request.finished])

    for request in requests:
        steps, expected = request.decoding.logprobs, solo_steps(tuple(request.layout.ids))
        assert request.error is None
        assert request.finish_reason == "cancelled" or len(steps) == request.settings.max_new_tokens
        for step, wanted in zip(steps, expected, strict=False):
            assert (step.token_id, step.logprob) == (wanted.token_id, pytest.approx(wanted.logprob, abs=1e-4))
    stats = llm.kv_cache_stats
    assert stats.used_pages == stats.used_states == 0
    assert stats.suspensions > 0
