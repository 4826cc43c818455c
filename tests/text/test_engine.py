"""The engine against transformers: in every kind of pool, under preemption, on threads and after faults."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file

from omni_models.llm import models
from omni_pipelines import KVCacheConfig, TextPipeline
from tests.helpers.checkpoints import edit_json
from tests.helpers.llms import SMOLLM, force_suspensions, greedy, load_llm, poison_new_pages, random_ids

PAGE_BYTES = 3 * 2 * 8 * 2 * 16 * 4  # of eight tokens
SMALL_PAGES = {"tokens_per_block": 8}


def pools(tmp_path, tokens, page_bytes=PAGE_BYTES):
    """Roomy and tight ones, of both versions."""
    tight = SMALL_PAGES | {"max_tokens": tokens}
    lower = {"host_cache_size": 3 * page_bytes, "disk_cache_size": 60 * page_bytes, "disk_cache_path": tmp_path}
    v1 = {"use_kv_cache_manager_v2": False}
    return {"roomy": {}, "v1": v1, "tight v1": tight | v1, "tight": tight, "tiers": tight | lower}


def check_every_pool(make, prompts, expected, count, configs):
    for name, cache in configs.items():
        llm = make(cache)
        for _ in ("cold", "warm"):
            assert llm(prompts, max_new_tokens=count, temperature=0).token_ids == expected, name
        assert llm(prompts[1], max_new_tokens=count, temperature=0).token_ids == expected[1:2]
        stats = llm.kv_cache_stats
        assert stats.used_pages == 0 and (stats.suspensions > 0) == (name not in ("roomy", "v1"))
        assert (stats.reused_tokens > 0) == ("v1" not in name) and (stats.onboarded > 0) == (name == "tiers")
        assert stats.dropped or name != "tight"


def sharing_prompts():
    shared, *tails = random_ids(19, 1, 13, 20, 5)
    return [shared + tail for tail in tails] + random_ids(1, 8, seed=1)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3-vl", "qwen2-moe", "qwen3-moe"])
def test_greedy_equals_transformers(llm_folder, family, tmp_path, monkeypatch):
    poison_new_pages(monkeypatch)
    folder, prompts = llm_folder(family), sharing_prompts()
    expected = [greedy(folder, prompt, 30) for prompt in prompts]
    assert len({token for ids in expected for token in ids}) > 20
    check_every_pool(
        lambda cache: load_llm(folder, cache, max_batch_tokens=16), prompts, expected, 30, pools(tmp_path, 88)
    )


def as_transformers_model(folder, target, family):
    """Nano's text tower is a Qwen3. Edge's, with relu² and no norms on queries and keys, is an Arcee."""
    config = json.loads((folder / "transformer/config.json").read_text())
    names = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes = {name: config[name] for name in (*names, "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act")}
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": config["rope_theta"]}, "eos_token_id": None}
    kind = transformers.Qwen3ForCausalLM if family == "nano" else transformers.ArceeForCausalLM
    model, weights = kind(kind.config_class(**sizes)), load_file(next(folder.glob("transformer/*.safetensors")))
    renames = {"model.": "", "q_proj": "to_q", "k_proj": "to_k", "v_proj": "to_v", "o_proj": "to_out"}
    for key, weight in model.state_dict().items():
        for theirs, published in (renames | {"q_norm": "norm_q", "k_norm": "norm_k"}).items():
            key = key.replace(theirs, published)
        weight.copy_(weights[key])
    model.save_pretrained(target)
    return target


@pytest.mark.parametrize("family", ["nano", "edge"])
def test_the_reasoner_equals_transformers_and_shares_its_weights(ours, folder_of, family, tmp_path):
    twin, prompts, pipe = (
        as_transformers_model(folder_of(family), tmp_path / "twin", family),
        sharing_prompts(),
        ours(family),
    )
    expected = [greedy(twin, prompt, 30) for prompt in prompts]

    def shared(cache):
        return TextPipeline.from_pipe(pipe, kv_cache_config=KVCacheConfig(**cache), ignore_eos=True)

    check_every_pool(shared, prompts, expected, 30, pools(tmp_path, 88))
    assert set(shared({}).model.parameters()) < set(pipe.transformer.parameters())
    assert load_llm(folder_of(family))(prompts, max_new_tokens=30, ignore_eos=True).token_ids == expected


def test_smollm2_equals_transformers(tmp_path):
    llm = TextPipeline.from_pretrained(SMOLLM, dtype=torch.float32, enable_tokenization_cache=True)
    chats = [[{"role": "user", "content": text}] for text in ("Name the planets in order.", "Write a poem about rain.")]
    prompts = [*map(llm.encode, chats), llm.encode("def fibonacci(n):"), llm.encode("Once upon a time")]
    assert prompts[0] == llm.tokenizer.apply_chat_template(chats[0], add_generation_prompt=True)["input_ids"]
    expected = [greedy(SMOLLM, prompt, 8) for prompt in prompts]

    def make(cache):
        return TextPipeline(llm.model, llm.tokenizer, kv_cache_config=KVCacheConfig(**cache))

    check_every_pool(make, prompts, expected, 8, pools(tmp_path, 64, 30 * 2 * 8 * 3 * 64 * 4))
    assert "".join(llm.stream(chats[0], max_new_tokens=8)) == llm.tokenizer.decode(
        expected[0], skip_special_tokens=True
    )


@pytest.fixture
def folder(llm_folder):
    return llm_folder("qwen3")


@pytest.mark.parametrize("length", [15, 16, 17])
def test_a_prompt_that_is_wholly_cached(folder, length):
    llm, (prompt,) = load_llm(folder, SMALL_PAGES), random_ids(length)
    cold, warm = (llm(prompt, max_new_tokens=5) for _ in range(2))
    assert cold.token_ids == warm.token_ids == [greedy(folder, prompt, 5)]
    assert (cold.reused_tokens, warm.reused_tokens, llm(prompt, cache_salt="a").reused_tokens) == (
        [0],
        [length - 1],
        [0],
    )


def test_equal_prompts_together_then_one_that_recycles_their_pages(folder, monkeypatch):
    poison_new_pages(monkeypatch)
    llm, (twin, third) = load_llm(folder, SMALL_PAGES | {"max_tokens": 96}), random_ids(33, 40)
    counts = [{"max_new_tokens": count} for count in (2, 14, 5)]
    expected = [greedy(folder, prompt, count) for prompt, count in ((twin, 2), (twin, 14), (third, 5))]
    assert llm([twin, twin, third], each=counts).token_ids == expected


@pytest.mark.parametrize("evict", [False, True])
@pytest.mark.parametrize("host_pages", [0, 99])
def test_a_suspension_at_every_step_changes_nothing(folder, monkeypatch, evict, host_pages):
    prompts, sampled = sharing_prompts(), {"max_new_tokens": 12, "temperature": 1.0, "seed": 3}
    expected = load_llm(folder)(prompts, **sampled).token_ids
    force_suspensions(monkeypatch, evict=evict), poison_new_pages(monkeypatch)
    llm = load_llm(folder, SMALL_PAGES | {"host_cache_size": host_pages * PAGE_BYTES})
    assert llm(prompts, **sampled).token_ids == expected and llm.kv_cache_stats.suspensions > 50


def test_a_request_larger_than_the_pool_is_refused_and_the_next_finishes(folder):
    llm = load_llm(folder, {"max_tokens": 64})
    with pytest.raises(ValueError, match="whole K/V cache holds 64"):
        llm([[1], *random_ids(60)], max_new_tokens=5)
    assert len(llm(random_ids(59), max_new_tokens=5, ignore_eos=True).token_ids[0]) == 5


def test_the_version_comes_from_the_outer_class_and_the_shapes_from_the_inner_config(llm_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(llm_folder("qwen3-vl"), tmp_path / "wrapper")
    edit_json(folder / "config.json", num_hidden_layers=1, num_key_value_heads=1, hidden_size=8)
    text = json.loads((folder / "config.json").read_text())["text_config"] | {"architectures": ["LlamaForCausalLM"]}
    edit_json(folder / "config.json", text_config=text)

    def version(preferred, **cache):
        monkeypatch.setattr(
            models.Qwen3VLForConditionalGeneration, "get_preferred_kv_cache_manager_version", lambda *_: preferred
        )
        llm = load_llm(folder, cache)
        assert llm([1, 2], max_new_tokens=3).token_ids == [greedy(llm_folder("qwen3-vl"), [1, 2], 3)]
        return llm._engine.scheduler.cache.is_v2

    assert models.Cosmos3Reasoner.get_preferred_kv_cache_manager_version({}) == "V2"
    assert [version(preferred) for preferred in ("V2", "V1", None)] == [True, False, False]
    assert version("V1", use_kv_cache_manager_v2=True) is True
    for preferred, cache, message in [("V3", {}, "should prefer"), (None, {"host_cache_size": 9}, "needs the V2")]:
        with pytest.raises(ValueError, match=message):
            version(preferred, **cache)


@pytest.mark.parametrize("profile_memory", [True, False])
def test_a_fraction_alone_settles_the_quota_and_the_smallest_limit_wins(folder, profile_memory, monkeypatch):
    monkeypatch.setattr("omni_pipelines.text.engine.free_bytes", lambda device: 10**8)

    def pages(**cache):
        llm = load_llm(folder, SMALL_PAGES | cache | {"profile_memory": profile_memory})
        llm([1], max_new_tokens=1)
        return llm.kv_cache_stats.free_pages + llm.kv_cache_stats.cached_pages

    page = PAGE_BYTES * 24 // 16
    assert (pages(free_gpu_memory_fraction=0.5) == 10**8 // 2 // page) != profile_memory
    assert pages(free_gpu_memory_fraction=0.5, max_tokens=80, max_gpu_total_bytes=7 * page) == 7


def test_eight_threads_share_passes_and_get_their_solo_results(folder):
    llm, prompts, sizes, together = load_llm(folder), random_ids(*range(3, 43, 5)), [], threading.Barrier(8)
    settings = {"max_new_tokens": 60, "temperature": 0.9, "top_k": 40, "ignore_eos": True}
    expected = [llm(prompt, seed=seed, **settings).texts[0] for seed, prompt in enumerate(prompts)]
    llm.model.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))

    def ask(seed):
        together.wait()
        return (
            "".join(llm.stream(prompts[seed], seed=seed, **settings))
            if seed % 2
            else llm(prompts[seed], seed=seed, **settings).texts[0]
        )

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == expected
    assert max(sizes) > 1 and llm(prompts, seed=0, **settings).texts == expected


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_after_a_fault_in_a_pass_the_next_call_is_right(folder, fault):
    llm, (prompt,) = load_llm(folder), random_ids(40)

    def fail(*_):
        raise fault

    with llm.model.layers[1].register_forward_hook(fail), pytest.raises(fault):
        llm(prompt)
    assert llm(prompt, max_new_tokens=5).token_ids == [greedy(folder, prompt, 5)]


def test_changed_weights_never_get_stale_kv(folder):
    llm, (prompt,) = load_llm(folder), random_ids(40)
    llm(prompt, max_new_tokens=1)
    llm.model.layers[0].self_attn.v_proj.weight.mul_(-1)
    assert llm(prompt, max_new_tokens=1).reused_tokens == [0]
    assert llm.to(torch.bfloat16)(prompt, max_new_tokens=1).reused_tokens == [0]


def test_one_requests_trouble_is_its_own(folder):
    llm = load_llm(folder, SMALL_PAGES | {"max_gpu_total_bytes": 10 * PAGE_BYTES}, dtype=torch.bfloat16)
    stream = llm.stream(*random_ids(70), max_new_tokens=30, ignore_eos=True)
    next(stream)
    with pytest.raises(FloatingPointError):
        llm([1, 2, 3, 4, 5], repetition_penalty=1e-40, max_new_tokens=3)
    next(stream)
    llm.to(torch.float32)  # which halves the pool
    assert llm([1], max_new_tokens=2).token_ids[0]
    with pytest.raises(ValueError, match="whole K/V cache"):
        list(stream)


def test_a_request_whose_pass_fails_takes_no_other_with_it(folder):
    llm = TextPipeline.from_pretrained(folder)
    expected = llm([1, 2, 3], max_new_tokens=8).token_ids[0]

    def fail_if_long(_, args):
        if len(args[0]) > 50:
            raise torch.OutOfMemoryError

    updates = llm.stream([1, 2, 3], max_new_tokens=8)
    first_piece = next(updates)
    with llm.model.embed_tokens.register_forward_pre_hook(fail_if_long), ThreadPoolExecutor(1) as pool:
        failing = pool.submit(llm, [5] * 60)
        assert isinstance(failing.exception(), torch.OutOfMemoryError)
        assert first_piece + "".join(updates) == llm.tokenizer.decode(expected, skip_special_tokens=True)
