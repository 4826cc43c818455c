"""Block diffusion against a naive version of each strategy."""

import json
from functools import cache
from itertools import islice

import pytest
import torch

from benchmarks.answers import is_right
from mini.evaluate_text import held_out_prompts, score
from omni_pipelines import TextPipeline
from omni_pipelines.apps.cli import main
from omni_pipelines.text import engine
from omni_pipelines.text.diffusion import FastDLLMMode
from omni_pipelines.text.folder import build_empty
from tests.helpers.llms import force_suspensions, load_llm, poison_new_pages, random_ids
from tests.helpers.naive_diffusion import Naive

FAST, MULTI = (
    {"decoding_strategy": "fast_dllm_v2", "threshold": 0.5},
    {"decoding_strategy": "multi_bd", "threshold": 0.5},
)
ROUTES = {
    "plain": FAST,
    "dual cache": FAST | {"use_block_cache": True},
    "dual cache, small blocks": FAST | {"use_block_cache": True, "block_size": 8, "sub_block_size": 4},
    "multi": MULTI | {"block_size": 8, "semi_complete_threshold": 0.5},
    "multi, large blocks": MULTI | {"buffer_size": 2},
    "multi, one block": MULTI | {"buffer_size": 1, "block_size": 8},
}


@pytest.fixture(scope="module")
def folder(llm_folder):
    return llm_folder("dllm")


@pytest.fixture(scope="module")
def prompts(folder):
    """Around multiples of the block, with shared starts, and with typed masks in a whole block and in the tail."""
    (text,), mask = random_ids(70), load_llm(folder).model.mask_token_id
    return [text[:1], text[:31], text[:32], text[:33], text[:64], [*text[:5], mask, *text[6:36], mask, mask, 7]]


@pytest.fixture(scope="module")
def reference(folder, prompts):
    naive = Naive(folder, len(load_llm(folder).tokenizer))

    @cache
    def solve(route, index):
        settings = ROUTES[route] | {"max_new_tokens": 37 + index}
        strategy = getattr(naive, settings["decoding_strategy"])
        ids = strategy(
            prompts[index], **{name: value for name, value in settings.items() if name != "decoding_strategy"}
        )
        return settings, ids, naive.passes

    return solve


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("paged", [True, False])
def test_alone_cold_and_warm_equals_the_naive_version(folder, prompts, reference, route, paged, monkeypatch):
    poison_new_pages(monkeypatch)
    llm = load_llm(folder, {"use_kv_cache_manager_v2": paged}, max_batch_tokens=40)
    for index, prompt in enumerate(prompts):
        settings, ids, passes = reference(route, index)
        llm.clear_cache()
        cold, warm = llm(prompt, **settings), llm(prompt, **settings)
        assert (cold.token_ids, cold.passes) == (warm.token_ids, warm.passes) == ([ids], [passes])
        block = settings.get("block_size", 32)
        assert warm.reused_tokens == [(len(prompt) - 1) // block * block * paged]


@pytest.mark.parametrize("stress", ["none", "tight", "suspend", "lose", "offload"])
def test_a_batch_that_mixes_every_mode_and_route(folder, prompts, reference, stress, monkeypatch):
    cases = [(route, index) for index in range(len(prompts)) for route in ROUTES]
    each, expected, _ = zip(*(reference(*case) for case in cases), strict=True)
    mixes, run_forward_pass = [], engine.run_forward_pass

    def watching(model, cache, chunks, *rest):
        mixes.append({getattr(chunk.request.decoding, "mode", None) for chunk in chunks})
        for request, _, _ in chunks:  # no open block is indexed
            assert request.block_table.shared * 32 <= len(request.decoding.tokens)
        return run_forward_pass(model, cache, chunks, *rest)

    monkeypatch.setattr(engine, "run_forward_pass", watching)
    poison_new_pages(monkeypatch)
    if stress in ("suspend", "lose", "offload"):
        force_suspensions(monkeypatch, evict=stress != "suspend")
    llm = load_llm(folder, {"tight": {"max_tokens": 640}, "offload": {"host_cache_size": 2**25}}.get(stress))
    for _ in ("cold", "warm") if stress in ("none", "tight") else ("cold",):
        assert llm([prompts[index] for _, index in cases], each=each).token_ids == list(expected)
    assert stress == "lose" or any(
        mix >= {FastDLLMMode.FULL_BUFFER_INIT, FastDLLMMode.SUB_BLOCK_REFINE, FastDLLMMode.FINAL_COMMIT}
        for mix in mixes
    )
    assert (llm.kv_cache_stats.suspensions > 0) == (stress != "none")
    assert stress == "tight" or any(FastDLLMMode.REPLAY in mix for mix in mixes) == (stress == "lose")


def test_the_routes_agree_where_they_must_and_not_elsewhere(folder, llm_folder, prompts):
    def agree(folder, **settings):
        llm, settings = load_llm(folder), settings | FAST | {"max_new_tokens": 50}
        return llm(prompts, **settings).token_ids == llm(prompts, **settings, use_block_cache=True).token_ids

    assert agree(llm_folder("dllm", num_hidden_layers=1)) and agree(folder, sub_block_size=32) and not agree(folder)


def test_at_threshold_one_a_pass_writes_one_token(folder, prompts):
    assert load_llm(folder)(prompts[2], threshold=1, max_new_tokens=65, ignore_eos=True).passes == [65]


def test_the_seed_token_is_sampled_like_any_other(folder, prompts):
    llm, aligned = load_llm(folder), prompts[2]

    def firsts(**settings):
        return {ids[0] for ids in llm([aligned] * 40, seed=0, max_new_tokens=1, **settings).token_ids}

    (best,) = firsts()
    assert len(firsts(temperature=5.0)) > 20 and len(firsts(temperature=5.0, top_k=3)) == 3
    assert firsts(temperature=1.0, top_p=0.001) == {best} != firsts(forbidden_token_ids=[best])
    mask, row = llm.model.mask_token_id, llm.model.lm_head.weight[best].clone()
    llm.model.lm_head.weight[mask:] = 2 * row  # the mask, and the ids past the tokenizer's
    assert firsts() == {best}


@pytest.mark.parametrize("route", ["dual cache", "multi"])
def test_sampled_requests_equal_their_solo_runs_and_share_no_settings(folder, prompts, route):
    llm, settings = load_llm(folder), ROUTES[route] | {"temperature": 0.8, "top_p": 0.9, "max_new_tokens": 21}
    before = llm(prompts[3], max_new_tokens=9).token_ids
    solo = [llm(prompt, seed=seed, **settings).token_ids[0] for seed, prompt in enumerate(prompts)]
    assert llm(prompts, seed=0, **settings).token_ids == solo != llm(prompts, seed=9, **settings).token_ids
    assert llm(prompts[3], max_new_tokens=9).token_ids == before


def test_a_stop_token_ends_it_only_when_no_mask_is_before_it(folder, prompts, reference):
    settings, ids, _ = reference("plain", 3)
    for token in (ids[4], ids[31]):  # the second seeds a block
        assert load_llm(folder)(prompts[3], **settings, stop_token_ids=token).token_ids == [ids[: ids.index(token) + 1]]


def test_drafts_fill_in(folder, prompts):
    llm, settings = load_llm(folder), FAST | {"max_new_tokens": 31}
    drafts, output = list(llm.drafts(prompts[3], **settings)), llm(prompts[3], **settings)
    blanks = [draft.count("░") for draft in drafts]
    assert [len(drafts), drafts[-1]] == [*output.passes, *output.texts]
    assert blanks == sorted(set(blanks), reverse=True) and blanks[0] > 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decoding_strategy": "autoregressive"}, "writes by diffusion"),
        ({"sub_block_size": 5}, "should divide"),
        ({"block_size": 64}, "`tokens_per_block` 32"),
        ({"buffer_size": 2}, "does not apply"),
        (MULTI | {"use_block_cache": True}, "does not apply"),
    ],
)
def test_bad_settings(folder, settings, message):
    with pytest.raises(ValueError, match=message):
        TextPipeline.from_pretrained(folder, **settings)


@pytest.mark.parametrize(
    ("sizes", "tied", "count"),
    [((1536, 8960, 12, 2, 151936), True, 1_543_714_304), ((3584, 18944, 28, 4, 152064), False, 15_231_233_024 // 2)],
)
def test_the_published_configs_build_with_their_parameter_counts(tmp_path, sizes, tied, count):
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
    config = {"architectures": ["Fast_dLLM_QwenForCausalLM"], "model_type": "Fast_dLLM_Qwen", "bd_size": 32}
    config |= {"num_hidden_layers": 28, "rope_theta": 1e6, "tie_word_embeddings": tied, "sliding_window": None}
    (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(names, sizes, strict=True))))
    model = build_empty(tmp_path)
    assert (sum(map(torch.numel, model.parameters())), model.mask_token_id) == (count, 151665)


def test_chat_takes_the_strategy_options(folder, capsys):
    flags = "--decoding-strategy multi_bd --block-size 8 --threshold 0.5 --max-new-tokens 20"
    assert main(["chat", "hello", "-m", str(folder), *flags.split()]) == 0
    expected = load_llm(folder)([{"role": "user", "content": "hello"}], **MULTI, block_size=8, max_new_tokens=20)
    assert capsys.readouterr().out == expected.texts[0] + "\n"


@pytest.mark.parametrize(
    ("text", "right"),
    [("3 + 4, so 1,200.", True), ("\\boxed{1200.0} of 7", True), ("1200, or rather 12", False), ("-1200", False)],
)
def test_exact_match_reads_the_final_number(text, right):
    assert is_right(text, "working\n#### 1,200") == right


def test_mini_text_keeps_a_short_prompt_at_several_tokens_a_pass():
    kept, tokens_per_pass = score(TextPipeline.from_pretrained("mini-text"), list(islice(held_out_prompts(), 60)))
    assert kept >= 57 and tokens_per_pass >= 2.4


def test_mini_text_reads_capitals_as_lower_case():
    prompts = ["a green cone and a red sphere", "A Green Cone and a Red Sphere", "A GREEN CONE AND A RED SPHERE"]
    lower, *others = TextPipeline.from_pretrained("mini-text")(
        [[{"role": "user", "content": x}] for x in prompts]
    ).texts
    assert "green cone" in lower and "red sphere" in lower and others == [lower] * 2
